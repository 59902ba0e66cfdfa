//! The errors that keep a command from starting, and the exit status of each.

use crate::SourceError;
use crate::campaign::CampaignError;
use shardcheck_job::JobError;
use shardcheck_pytorch::ops::OpsError;
use shardcheck_report::{ReportError, Status};

/// Why a command cannot start.
#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error(transparent)]
    Source(#[from] SourceError),
    #[error(transparent)]
    Report(#[from] ReportError),
    #[error(transparent)]
    Campaign(#[from] CampaignError),
    #[error(transparent)]
    Job(#[from] JobError),
    #[error(transparent)]
    Ops(#[from] OpsError),
    #[error("{0} has no loop with statements to repeat")]
    NoLoop(String),
    #[error("{0}")]
    Usage(&'static str),
    #[error("{0}")]
    Unavailable(String),
}

impl Refusal {
    pub fn status(&self) -> Status {
        match self {
            Self::Unavailable(_)
            | Self::Ops(OpsError::Unusable(_))
            | Self::Job(JobError::Unrunnable { .. } | JobError::Unattachable { .. })
            | Self::Campaign(CampaignError::Unrunnable { .. } | CampaignError::Unusable(_)) => {
                Status::Unchecked
            }
            _ => Status::Error,
        }
    }
}
