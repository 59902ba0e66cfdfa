//! Compares two reports for a pull request: `base` from before the change, and `head` from after
//! it.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};

use serde::Serialize;
use shardcheck_report::base::figures::{Count, amount, bytes};
use shardcheck_report::growth::{Growth, HeapSite, Measured, Site};
use shardcheck_report::markdown::{Page, block, code};
use shardcheck_report::workload::COLUMNS;
use shardcheck_report::{
    Kind, ReportError, ReportedFinding, Status, Workload, html, save_comparison,
};

use super::{Changes, Report};

const MOST_SITES: usize = 5;
const AT_PEAK: &str = "at the peak";

/// What a change did. It displays as Markdown that fits in a comment on GitHub.
#[derive(Clone, Debug, Serialize)]
pub struct Comparison<'a> {
    /// A failure if there is a regression, and unchecked if the head's report is incomplete.
    pub verdict: Status,
    /// What got worse, in Markdown.
    pub regressions: Vec<String>,
    /// What else a reviewer must know, such as an altered workload or bound, in Markdown.
    pub notices: Vec<String>,
    /// The findings whose causes only the head has.
    pub findings: Vec<&'a ReportedFinding>,
    /// What became of the programs that both reports ran.
    pub programs: Changes<'a>,
    #[serde(skip)]
    targets: Option<(&'a str, &'a str)>,
    #[serde(skip)]
    pairs: Vec<Pair<'a>>,
    #[serde(skip)]
    problems: &'a [String],
}

/// How far peak heaps may rise.
#[derive(Clone, Debug, PartialEq)]
pub struct PeakRise {
    /// The one workload that this is for, or `None` for all that have no rise of their own.
    pub workload: Option<String>,
    /// The rise, in percent of the base's peak.
    pub percent: f64,
}

impl PeakRise {
    const DEFAULT_PERCENT: f64 = 10.0;

    /// The last rise for this workload, or else the last for all.
    fn allowed(rises: &[Self], workload: &str) -> f64 {
        let last_for = |name| rises.iter().rfind(|rise| rise.workload.as_deref() == name);
        last_for(Some(workload))
            .or(last_for(None))
            .map_or(Self::DEFAULT_PERCENT, |rise| rise.percent)
    }
}

/// One workload on both sides, or on one.
#[derive(Clone, Copy, Debug)]
struct Pair<'a> {
    name: &'a str,
    base: Option<&'a Workload>,
    head: Option<&'a Workload>,
    /// The head's leak, if it has one.
    leak: Option<&'a ReportedFinding>,
}

impl<'a> Comparison<'a> {
    /// Compares the reports. A workload's peak heap may rise by 10%, unless `rises` say otherwise.
    pub fn new(base: &'a Report, head: &'a Report, rises: &[PeakRise]) -> Self {
        let has =
            |report: &Report, cause: &str| report.findings.iter().any(|each| each.cause == cause);
        let has_like = |report: &Report, finding: &ReportedFinding| {
            report.findings.iter().any(|other| other.is_like(finding))
        };
        let programs = Changes::new(base, head);
        let is_new =
            |each: &&ReportedFinding| !has_like(base, each) && !programs.excuses(&each.cause);
        let mut pairs = pairs(base, head);
        // The figures that come with a finding say nothing that the finding does not.
        pairs.retain(|pair| !has(base, pair.name) && !has(head, pair.name));
        let findings: Vec<_> = head.new_findings().filter(is_new).collect();
        let mut comparison = Self {
            verdict: Status::Pass,
            regressions: programs.regressions(&findings).collect(),
            notices: Vec::new(),
            findings,
            programs,
            targets: base.target.as_deref().zip(head.target.as_deref()),
            pairs,
            problems: &head.problems,
        };
        let (regressions, notices) = (&mut comparison.regressions, &mut comparison.notices);
        for pair in &comparison.pairs {
            let sentence = |rest: String| format!("{} {rest}.", code(pair.name));
            let allowed = PeakRise::allowed(rises, pair.name);
            let place = pair
                .failing_statement()
                .map(|text| format!("; the bound is first passed in {}", code(text)));
            let placed = |reason: String| sentence(reason + place.as_deref().unwrap_or_default());
            regressions.extend(pair.regressions(allowed).into_iter().map(placed));
            let has_own = rises.iter().any(|rise| rise.workload.as_deref() == Some(pair.name));
            let accepted =
                pair.peak_rise().filter(|&percent| has_own && 0.0 < percent && percent <= allowed);
            notices.extend(accepted.map(|percent| {
                sentence(format!("has a peak heap {percent:.1}% higher, which was accepted"))
            }));
            notices.extend(pair.notices().into_iter().map(sentence));
        }
        let named = rises.iter().filter_map(|rise| rise.workload.as_deref());
        let unknown = named.filter(|name| comparison.pairs.iter().all(|pair| pair.name != *name));
        notices.extend(
            unknown.map(|name| {
                format!("A rise was accepted for {}, which is no workload.", code(name))
            }),
        );
        // A workload that has begun to leak is one regression, though it has a finding too.
        let is_counted = |finding: &&&ReportedFinding| {
            let grown =
                comparison.pairs.iter().filter(|pair| !pair.regressions(f64::INFINITY).is_empty());
            let mut names = grown.map(|pair| pair.name);
            finding.kind == Kind::Leak && names.any(|name| finding.was_found_in(name))
        };
        let others = comparison.findings.iter().filter(|finding| !is_counted(finding));
        regressions.extend(others.map(|each| format!("{} is a new finding.", code(&each.cause))));
        let gone = base.findings.iter().filter(|each| !has_like(head, each));
        notices.extend(gone.map(|each| format!("{} is no longer found.", code(&each.cause))));
        if !base.problems.is_empty() {
            notices.push("The base's report is incomplete.".to_owned());
        }
        if !regressions.is_empty() {
            comparison.verdict = Status::Fail;
        } else if !head.problems.is_empty() {
            comparison.verdict = Status::Unchecked;
        }
        comparison
    }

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

    fn headline(&self) -> String {
        match self.verdict {
            Status::Fail => Count(self.regressions.len() as u64, "regression").to_string(),
            Status::Pass
                if self.notices.is_empty()
                    && self.programs.fixed.is_empty()
                    && !self.pairs.iter().any(Pair::differs) =>
            {
                "no change".to_owned()
            }
            Status::Pass => "no regression".to_owned(),
            _ => "incomplete".to_owned(),
        }
    }
}

fn pairs<'a>(base: &'a Report, head: &'a Report) -> Vec<Pair<'a>> {
    let mut pairs = BTreeMap::new();
    for (is_head, report) in [(false, base), (true, head)] {
        for workload in &report.workloads {
            let name = workload.name.as_str();
            // Several workloads may share a finding, whose program is that of the first.
            let leak = head
                .findings
                .iter()
                .find(|each| each.kind == Kind::Leak && each.was_found_in(name));
            let pair = pairs.entry(name).or_insert(Pair { name, base: None, head: None, leak });
            *(if is_head { &mut pair.head } else { &mut pair.base }) = Some(workload);
        }
    }
    let mut pairs: Vec<_> = pairs.into_values().collect();
    pairs.sort_by_key(|pair| !pair.differs());
    pairs
}

impl Pair<'_> {
    fn both(&self) -> Option<(&Measured, &Measured)> {
        Some((&self.base?.measured, &self.head?.measured))
    }

    fn is_altered(&self) -> bool {
        self.base.zip(self.head).is_some_and(|(base, head)| base.program != head.program)
    }

    fn cells(&self) -> [(Option<String>, Option<String>); COLUMNS.len()] {
        COLUMNS.map(|column| {
            let cell = |side: Option<&Workload>| side.map(|side| column.of(&side.measured));
            (cell(self.base), cell(self.head))
        })
    }

    /// The statement after which the head first held more than its bound. For a count that allocates
    /// nothing, such as events or references, this is all that tells the feature.
    fn failing_statement(&self) -> Option<&str> {
        let case = self.leak?.case.as_ref()?;
        let is_own = self.head.is_some_and(|head| case.program.trim() == head.program.trim());
        Some(
            case.program
                .lines()
                .nth((case.line? as usize).checked_sub(1)?)
                .filter(|_| is_own)?
                .trim(),
        )
    }

    fn differs(&self) -> bool {
        self.cells().iter().any(|(base, head)| base != head)
    }

    fn regressions(&self, max_peak_rise_percent: f64) -> Vec<String> {
        let Some(head) = self.head else { return Vec::new() };
        let mut found = Vec::new();
        let growth = |side: &Workload| side.measured.growth_per_step.unwrap_or_default();
        // A run without a verdict may only be filling its cache.
        let leaked = self.base.filter(|base| base.verdict == Status::Fail);
        let before: Growth = leaked.map(growth).unwrap_or_default();
        let is_faster =
            growth(head).rates().iter().zip(before.rates()).any(|(now, was)| *now > was);
        if head.verdict == Status::Fail && is_faster {
            found.push(format!("grows by {} per step", growth(head)));
        } else if head.verdict == Status::Fail && leaked.is_none() {
            let reason = head.failure.as_deref().map(|failure| format!(": {}", code(failure)));
            found.push(format!("fails{}", reason.unwrap_or(" the leak checks".to_owned())));
        }
        // A failure is the reason for its own peak.
        if let Some(percent) =
            self.peak_rise().filter(|&percent| percent > max_peak_rise_percent && found.is_empty())
        {
            found.push(format!(
                "has a peak heap {percent:.1}% higher, where {max_peak_rise_percent}% is allowed"
            ));
        }
        found
    }

    /// The rise of the peak heap in percent, if the two sides ran the same program.
    fn peak_rise(&self) -> Option<f64> {
        let (base, head) = self.both().filter(|_| !self.is_altered())?;
        let (base, head) = base.peak_heap_bytes.zip(head.peak_heap_bytes)?;
        Some(100.0 * (head as f64 - base as f64) / base as f64)
    }

    fn notices(&self) -> Vec<String> {
        let Some((base, head)) = self.both() else {
            return vec![if self.head.is_some() { "is new" } else { "was removed" }.to_owned()];
        };
        if self.is_altered() {
            return vec!["was altered by this change, so its peak heap is not judged".to_owned()];
        }
        if self.base.map(|base| base.verdict) == Some(Status::Fail)
            && self.head.map(|head| head.verdict) == Some(Status::Pass)
        {
            return vec!["is fixed: it no longer grows".to_owned()];
        }
        let bound = |side: &Measured, name: &str| {
            side.bounds.get(name).map_or("none".to_owned(), |&bound| amount(bound as f64))
        };
        let names = base
            .bounds
            .keys()
            .chain(head.bounds.keys().filter(|&name| !base.bounds.contains_key(name)));
        let altered = names.filter(|&name| base.bounds.get(name) != head.bounds.get(name));
        let notice = |name: &String| {
            let (was, is) = (bound(base, name), bound(head, name));
            format!("had its bound on {} altered by this change, from {was} to {is}", code(name))
        };
        altered.map(notice).collect()
    }

    /// Lists the sites behind each figure that changed.
    fn explain(&self, page: &mut Page) {
        let Some(head) = self.head.filter(|_| self.differs()) else { return };
        // A profile charges a pooled buffer to the line that first asked for it, which is not to blame.
        if self.leak.is_some_and(|leak| leak.cause == "leak-pool") {
            let name = code(self.name);
            return page.start(format!(
                "Sites in {name}: the buffer pool, which keeps more free buffers than its limit."
            ));
        }
        let mut items = grown_sites(&head.measured.sites);
        let steps = |side: &Measured| side.profiled.map(|profiled| profiled.to_step);
        // A leak ends its run early, and a profile of another length differs everywhere.
        if let Some((base, head)) = self.both()
            && let Some(steps) = steps(head)
                .filter(|&head_steps| Some(head_steps) == steps(base) || items.is_empty())
        {
            let mut add = |figure, unit: fn(f64) -> String, what: &str| {
                for (site, rise) in changed_sites(base, head, figure) {
                    let sign = if rise > 0.0 { "+" } else { "" };
                    let mut item =
                        format!("{sign}{} {what}, at {}", unit(rise), code(&site.location));
                    if !site.function.is_empty() {
                        item += &format!(" in {}", code(&site.function));
                    }
                    let callers =
                        changed_callers(base, head, site, rise).filter(|_| what == AT_PEAK);
                    items.push(
                        item + &callers
                            .map(|it| format!(", from {}", code(it)))
                            .unwrap_or_default(),
                    );
                }
            };
            add(|site| site.peak_bytes, bytes, AT_PEAK);
            if base.profiled.is_some_and(|profiled| profiled.to_step == steps) {
                add(|site| site.allocations, amount, &format!("allocations in {steps} steps"));
            }
        }
        if !items.is_empty() {
            page.start(format!("Sites in {}:", code(self.name)));
            page.list(items);
        }
    }
}

/// Lists each line that grew once, with the callers through which it grew most.
fn grown_sites(sites: &[Site]) -> Vec<String> {
    let mut lines: Vec<(&Site, f64)> = Vec::new();
    for site in sites {
        match lines.iter_mut().find(|(first, _)| first.location == site.location) {
            Some((_, rate)) => *rate += site.bytes_per_step,
            None => lines.push((site, site.bytes_per_step)),
        }
    }
    lines.sort_by(|a, b| b.1.total_cmp(&a.1));
    let item = |&(site, rate): &(&Site, f64)| {
        let callers = site.callers.iter().map(|caller| format!(", from {}", code(caller)));
        let callers: String = callers.collect();
        let function =
            site.function.as_deref().map(|name| format!(" in {}", code(name))).unwrap_or_default();
        format!("{} per step allocated at {}{function}{callers}", bytes(rate), code(&site.location))
    };
    lines.iter().take(MOST_SITES).map(item).collect()
}

/// The largest changes of a figure. Lines move between commits, so sites are matched by file and
/// function, and named by their largest line.
fn changed_sites<'a>(
    base: &'a Measured,
    head: &'a Measured,
    figure: fn(&HeapSite) -> u64,
) -> Vec<(&'a HeapSite, f64)> {
    let mut changes = BTreeMap::new();
    for (side, sign) in [(base, -1.0), (head, 1.0)] {
        let mut sites: Vec<_> = side.heap_sites.iter().collect();
        sites.sort_by_key(|site| figure(site));
        for site in sites {
            let change = changes.entry(identity(site)).or_insert((site, 0.0));
            *change = (site, change.1 + sign * figure(site) as f64);
        }
    }
    let mut changes: Vec<_> = changes.into_values().filter(|(_, rise)| *rise != 0.0).collect();
    changes.sort_by(|a, b| b.1.abs().total_cmp(&a.1.abs()));
    changes.truncate(MOST_SITES);
    changes
}

fn identity(site: &HeapSite) -> (Option<&str>, &str) {
    (site.location.split(':').next(), &site.function)
}

/// The callers through which a site's bytes at the peak changed most, in the direction of `rise`.
fn changed_callers<'a>(
    base: &'a Measured,
    head: &'a Measured,
    site: &HeapSite,
    rise: f64,
) -> Option<&'a str> {
    let mut changes = BTreeMap::<&str, f64>::new();
    for (side, sign) in [(base, -rise.signum()), (head, rise.signum())] {
        let alike = side.heap_sites.iter().filter(|other| identity(other) == identity(site));
        for (callers, &bytes) in alike.flat_map(|other| &other.peak_bytes_by_callers) {
            *changes.entry(callers).or_default() += sign * bytes as f64;
        }
    }
    let (callers, change) = changes.into_iter().max_by(|a, b| a.1.total_cmp(&b.1))?;
    (change > 0.0 && !callers.is_empty()).then_some(callers)
}

impl fmt::Display for Comparison<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut page = Page::default();
        page.start(format!("## shardcheck: {}", self.headline()));
        if let Some((base, head)) = self.targets {
            page.start(format!("From {} to {}.", code(base), code(head)));
        }
        let regressions = self.regressions.iter().map(|each| format!("**Regression:** {each}"));
        page.list(regressions.chain(self.notices.iter().cloned()));
        self.problems.iter().for_each(|problem| page.start(block(problem)));
        self.programs.describe(&mut page);
        if !self.pairs.is_empty() {
            page.table("Workload", &COLUMNS.map(|column| column.title));
        }
        for pair in &self.pairs {
            let cells = pair.cells().map(|(base, head)| match (base, head) {
                (Some(base), Some(head)) if base == head => head,
                (base, head) => {
                    let [base, head] = [base, head].map(|side| side.unwrap_or("absent".to_owned()));
                    format!("{base} → **{head}**")
                }
            });
            page.row(pair.name, cells);
        }
        self.pairs.iter().for_each(|pair| pair.explain(&mut page));
        self.findings.iter().for_each(|finding| page.finding(finding));
        f.write_str(page.finish().trim_end())
    }
}
