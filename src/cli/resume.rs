//! `shardcheck resume`, and `merge` on the folders that it writes.

use std::path::PathBuf;

use shardcheck_job::resume::{self, ResumeSettings};

use super::args::Resume;
use super::console;
use super::context::Context;
use super::refusal::Refusal;

impl Context {
    pub fn resume(&self, resume: &Resume) -> Result<u8, Refusal> {
        let settings = ResumeSettings {
            command: resume.command.clone(),
            then: resume.then.clone(),
            save: resume.save,
            steps: resume.steps,
            out: self.out.clone(),
            stall: resume.waits.stall(),
            save_timeout: resume.waits.save_timeout(),
            announce: console::announce,
            diverts_output: self.json,
            known: self.known.clone(),
        };
        Ok(self.show_job(resume::run(&settings)?))
    }

    pub fn merge_resumes(&self, folders: &[PathBuf]) -> Result<u8, Refusal> {
        Ok(self.show_whole(&resume::merge(folders, &self.out, &self.known)?, Some(&self.page())))
    }
}
