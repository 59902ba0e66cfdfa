//! A report as a folder of files.

use std::path::{Path, PathBuf};
use std::{fs, io};

use serde::{Deserialize, Serialize};

use super::{Comparison, Report, VERSION, html, junit, markdown};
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

impl Comparison<'_> {
    /// Writes `comparison.json`, `report.md` and `report.html`, and gives the last one's path. Beside
    /// another command's report, the pages are `comparison.md` and `comparison.html`.
    pub fn save(&self, folder: &Path) -> Result<PathBuf, ReportError> {
        // Users' text is only ever code in the Markdown, and so is escaped.
        let (markdown, mut body) = (self.to_string(), String::new());
        let events =
            pulldown_cmark::Parser::new_ext(&markdown, pulldown_cmark::Options::ENABLE_TABLES);
        pulldown_cmark::html::push_html(&mut body, events);
        let body = maud::html! { main.comparison.(self.verdict) { (maud::PreEscaped(body)) } };
        save_comparison(folder, self, markdown, html::document(self.verdict, body))
    }
}

fn save_comparison(
    folder: &Path,
    data: &impl Serialize,
    markdown: String,
    html: String,
) -> Result<PathBuf, ReportError> {
    let stem = folder.join(if folder.join(REPORT_FILE).exists() { "comparison" } else { "report" });
    let write = || {
        replace(&folder.join("comparison.json"), &serde_json::to_vec(data)?)?;
        replace(&stem.with_extension("md"), markdown.as_bytes())?;
        replace(&stem.with_extension("html"), html.as_bytes())
    };
    write().map(|()| stem.with_extension("html")).map_err(ReportError::writing(folder))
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

    /// Writes the pages of a comparison of two audits, as [`Comparison::save`] does.
    pub fn save_as_comparison(&self, folder: &Path) -> Result<PathBuf, ReportError> {
        save_comparison(folder, self, markdown::page(self), html::page(self))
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
