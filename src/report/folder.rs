//! A report as a folder of files.

use std::path::{Path, PathBuf};
use std::{fs, io};

use serde::Deserialize;

use super::{Report, VERSION, html, junit, markdown};
use crate::base::files::replace;

pub(crate) const REPORT_FILE: &str = "report.json";

/// Why a report could not be read or written.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ReportError {
    /// A file is missing, or is no report that this release reads.
    #[error("cannot read {}: {reason}", path.display())]
    Unreadable {
        /// Its path.
        path: PathBuf,
        /// What is wrong with it.
        reason: String,
    },
    /// A file or folder cannot be written.
    #[error("cannot write to {}: {error}", path.display())]
    Unwritable {
        /// Its path.
        path: PathBuf,
        /// The reason.
        error: io::Error,
    },
}

impl ReportError {
    /// For `map_err` on a write to `path`.
    pub fn writing(path: &Path) -> impl Fn(io::Error) -> Self {
        move |error| Self::Unwritable { path: path.to_owned(), error }
    }
}

impl Report {
    /// Writes `report.json`, `report.md`, `report.html` and `junit.xml`, each whole or not at all.
    pub fn save(&self, folder: &Path) -> Result<(), ReportError> {
        let files = [
            (REPORT_FILE, serde_json::to_vec(self).map_err(io::Error::from)),
            ("report.md", Ok(markdown::page(self).into_bytes())),
            ("report.html", Ok(html::page(self).into_bytes())),
            ("junit.xml", junit::document(self)),
        ];
        files.into_iter().try_for_each(|(name, bytes)| {
            let path = folder.join(name);
            bytes.and_then(|bytes| replace(&path, &bytes)).map_err(ReportError::writing(&path))
        })
    }

    /// Reads a `report.json`, given that file or its folder.
    pub fn open(path: &Path) -> Result<Self, ReportError> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        let path = if path.is_dir() { path.join(REPORT_FILE) } else { path.to_owned() };
        let read = || {
            let bytes = fs::read(&path).map_err(|error| error.to_string())?;
            let damaged = |error| format!("it is not a report: {error}");
            match serde_json::from_slice(&bytes).map_err(damaged)? {
                Versioned { version: VERSION } => serde_json::from_slice(&bytes).map_err(damaged),
                Versioned { version } => {
                    Err(format!("it has version {version}, and this release reads {VERSION}"))
                }
            }
        };
        read().map_err(|reason| ReportError::Unreadable { path, reason })
    }
}
