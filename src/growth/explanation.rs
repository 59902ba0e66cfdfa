//! What a traced window of steps says about growth.

use serde::Deserialize;

use super::{Measured, Rate, Site};

/// What grows less than this, beside the largest of its kind, is not named.
const SMALLEST_SHARE: f64 = 0.01;

/// Each figure is a rise over the window, as `inspection.py` sends it.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Explanation {
    /// The allocating line and then the user's, with bytes.
    sites: Vec<(Vec<String>, i64)>,
    types: Vec<(String, i64)>,
    containers: Vec<(String, i64)>,
    native: Vec<(String, i64)>,
}

impl Explanation {
    /// The containers that grew at all.
    pub fn rare_holders(&self, steps: u64) -> Vec<Rate> {
        let rate = |(name, rise): &(String, i64)| Rate {
            name: name.clone(),
            per_step: *rise as f64 / steps as f64,
        };
        large(&self.containers, 1).map(rate).collect()
    }

    /// Adds what rose at least every other step: the rest may be chance. The sites cover fewer steps.
    pub fn add_to(&self, measured: &mut Measured, [site_steps, steps]: [u64; 2]) {
        const SMALLEST_OBJECT_BYTES: i64 = 16;
        let least = steps.div_ceil(2) as i64;
        let per_step = |rise: i64| rise as f64 / steps as f64;
        let site = |(lines, bytes): &(Vec<String>, i64)| {
            let (location, callers) = lines.split_first()?;
            let (location, callers) = (location.clone(), callers.to_vec());
            Some(Site { location, callers, bytes_per_step: *bytes as f64 / site_steps as f64 })
        };
        measured.sites = large(&self.sites, site_steps as i64 * SMALLEST_OBJECT_BYTES)
            .filter_map(site)
            .collect();
        let rates = |rises| {
            let rate = |(name, rise): &(String, i64)| Rate {
                name: name.clone(),
                per_step: per_step(*rise),
            };
            large(rises, least).map(rate).collect()
        };
        if let Some(memory) = &mut measured.python {
            memory.types = rates(&self.types);
            memory.holders = rates(&self.containers);
            memory.native_references = rates(&self.native);
        }
    }
}

fn large<T>(rises: &[(T, i64)], least: i64) -> impl Iterator<Item = &(T, i64)> {
    let largest = rises.iter().map(|(_, rise)| *rise).max().unwrap_or(0);
    let least = least.max((largest as f64 * SMALLEST_SHARE) as i64);
    rises.iter().filter(move |(_, rise)| *rise >= least)
}
