//! Faults of PyTorch that are known, each from a file in `catalogue/`.

use serde::Deserialize;

use crate::growth::Site;

const FILES: [&str; 1] = [include_str!("../../catalogue/fused-adamw-leak.toml")];

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Entry {
    title: String,
    /// The number of its issue in pytorch/pytorch.
    upstream: u32,
    /// The versions that were tried, and have it or not.
    affected: Vec<String>,
    free: Vec<String>,
    leaks_in: String,
}

fn entries() -> impl Iterator<Item = Entry> {
    FILES.iter().map(|text| basic_toml::from_str(text).expect("a test reads the catalogue"))
}

/// A sentence on the fault that leaks at these sites, unless this version is known to be free of it.
pub(crate) fn naming(sites: &[Site], version: Option<&str>) -> Option<String> {
    let release = version.and_then(|it| it.split('+').next()).unwrap_or_default();
    let Entry { title, upstream, affected, free, .. } = entries().find(|entry| {
        sites.iter().any(|site| site.function.as_ref() == Some(&entry.leaks_in))
            && entry.free.iter().all(|it| it != release)
    })?;
    let [affected, free] = [affected, free].map(|versions| versions.join(" and "));
    Some(format!(
        "this is pytorch/pytorch#{upstream}; {free} are free of it\n  {title}, as seen on {affected}"
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_fault_is_named_by_its_site_but_not_on_a_version_without_it() {
        for entry in entries() {
            let (location, callers, function) = (String::new(), Vec::new(), Some(entry.leaks_in));
            let sites = [Site { location, callers, function, bytes_per_step: 1.0 }];
            let named = naming(&sites, Some(&entry.affected[0])).unwrap();
            assert!(named.contains(&format!("#{};", entry.upstream)), "{named}");
            assert_eq!(naming(&sites, Some(&format!("{}+cpu", entry.free[0]))), None);
        }
        assert_eq!(naming(&[], None), None);
    }
}
