//! The files that `check`, `run` and `leak` leave, and `--known`.

use std::fs;

use pulldown_cmark::{Event, Parser, Tag};
use serde_json::{Value, json};
use shardcheck::report::Report;

use crate::scratch::Scratch;

pub const TRAINING: &str = "mesh(dp=2)
net = Sequential(Linear(3, 5), Linear(5, 2))
fully_shard(net, per_layer=True)
opt = AdamW(net, fused=True)
for i in range(300):
    x = randn([4, 3], at=[Shard(0)])
    y = forward(net, x)
    loss = sum(y)
    backward(loss)
    step(opt)
    zero_grad(opt)
";
/// A file's name that is markup in every format.
pub const MARKUP: &str = "<img src=x> `` | [a](b) @all &amp; \"\u{1}\n# ]]>.shard";

/// Markdown as GitHub reads it has no HTML, links or headings but the page's own, and no row of
/// a table is cut short.
#[track_caller]
pub fn assert_is_plain(markdown: &str) {
    let mut in_code = false;
    for event in Parser::new_ext(markdown, pulldown_cmark::Options::ENABLE_TABLES) {
        match event {
            Event::Start(Tag::CodeBlock(_)) => in_code = true,
            Event::End(_) => in_code = false,
            Event::Html(_) | Event::InlineHtml(_) | Event::Start(Tag::Link { .. }) => {
                panic!("{event:?} in {markdown}")
            }
            Event::Text(text) => assert!(in_code || !text.contains(['@', '<', '`']), "{markdown}"),
            _ => {}
        }
    }
}

fn report(scratch: &Scratch) -> Value {
    serde_json::from_str(&scratch.read("shardcheck-out/report.json")).unwrap()
}

/// The names of its elements, and the value of each `name` attribute.
fn junit(scratch: &Scratch) -> Vec<String> {
    use quick_xml::events::Event;
    let text = scratch.read("shardcheck-out/junit.xml");
    assert!(!text.contains(|each: char| each.is_control() && each != '\n'));
    let (mut reader, mut names) = (quick_xml::Reader::from_str(&text), Vec::new());
    loop {
        match reader.read_event().unwrap() {
            Event::Eof => return names,
            Event::Start(tag) | Event::Empty(tag) => {
                names.push(String::from_utf8(tag.name().0.to_vec()).unwrap());
                let name = tag.try_get_attribute("name").unwrap();
                names.extend(name.map(|name| name.unescape_value().unwrap().into_owned()));
            }
            _ => {}
        }
    }
}

#[test]
fn a_loops_report_has_its_series_rates_and_sites() {
    let scratch = Scratch::with("train.shard", TRAINING);
    assert_eq!(scratch.json("leak train.shard", 0), report(&scratch));
    let report = Report::open(&scratch.path("shardcheck-out")).unwrap();
    let measured = &report.workloads[0].measured;
    let series = &measured.series;
    assert_eq!((series.steps[0], series.steps.last(), series.ranks.len()), (1, Some(&300), 2));
    assert!(series.steps.len() <= 130 && series.steps.is_sorted());
    assert_eq!(series.ranks[1].specs.last(), Some(&measured.specs.live));
    assert_eq!(measured.allocations_per_step, series.allocations.last().map(|&count| count as f64));
    // Each layer is gathered twice and reduced once. Padded, they have 24 and 12 floats.
    assert_eq!(measured.collective_bytes_per_step, Some(3.0 * 4.0 * (24.0 + 12.0)));
    assert!(measured.heap_sites.iter().any(|site| site.location.starts_with("core/src/optim/")));
    let profile: Value =
        serde_json::from_str(&scratch.read("shardcheck-out/dhat-heap.json")).unwrap();
    let peak = profile["pps"].as_array().unwrap().iter().map(|point| point["gb"].as_u64()).sum();
    assert_eq!(measured.peak_heap_bytes, peak);
    assert_eq!(
        junit(&scratch),
        ["testsuites", "testsuite", "shardcheck", "testcase", "train.shard"]
    );
}

#[test]
fn a_leaks_pages_open_with_it_and_name_its_line() {
    let scratch = Scratch::with("train.shard", TRAINING);
    scratch.run("leak train.shard --inject scalar-spec-leak", 1);
    for page in ["report.md", "report.html"] {
        let page = scratch.read(&format!("shardcheck-out/{page}"));
        assert!(
            page.contains("leaks 4 specs") && page.contains("core/src/layout/spec.rs:"),
            "{page}"
        );
    }
    assert!(junit(&scratch).contains(&"failure".to_owned()));
}

#[test]
fn run_and_random_leaks_leave_a_profile_too() {
    let scratch = Scratch::with("flat.shard", "mesh(dp=2)\nx = randn([3])\n");
    scratch.run("run flat.shard", 0);
    assert!(scratch.read("shardcheck-out/dhat-heap.json").contains("\"pps\""));
    scratch.run("check --random-only --cases 1", 0);
    assert!(!scratch.path("shardcheck-out/dhat-heap.json").exists(), "it is the earlier run's");
    let found = scratch.json("check --random-only --cases 20000 --inject slow-heap-leak", 1);
    assert_eq!(found["workloads"][0]["name"], "leak-heap-bytes");
    assert!(scratch.path("shardcheck-out/dhat-heap.json").exists());
}

#[test]
fn a_refusal_replaces_an_earlier_report_and_makes_no_folder() {
    let scratch = Scratch::with("flat.shard", "mesh(dp=2)\nx = randn([3])\n");
    scratch.run("run missing.shard", 2);
    assert!(!scratch.path("shardcheck-out").exists());
    scratch.run("run flat.shard", 0);
    scratch.run("run missing.shard", 2);
    assert_eq!(report(&scratch)["verdict"], "error");
    assert!(junit(&scratch).contains(&"error".to_owned()));
}

#[test]
fn a_name_stays_text_in_every_format() {
    let scratch = Scratch::with(MARKUP, TRAINING);
    for (flags, status) in [("", 0), ("--inject scalar-spec-leak", 1)] {
        scratch.run(&format!("leak {} {flags}", shlex::try_quote(MARKUP).unwrap()), status);
        let html = scratch.read("shardcheck-out/report.html");
        assert!(html.contains("&lt;img src=x&gt;") && !html.contains("<img"));
        assert_is_plain(&scratch.read("shardcheck-out/report.md"));
        let shown = MARKUP.replace(char::is_control, "\u{fffd}");
        assert_eq!(junit(&scratch).contains(&shown), status == 0);
    }
}

#[test]
fn known_causes_are_reported_and_only_new_ones_fail() {
    let scratch = Scratch::new();
    let check = "check --random-only --cases 1500 --inject mean-by-local-size";
    let all = scratch.json(&format!("{check} --keep-going"), 1);
    let causes =
        all["findings"].as_array().unwrap().iter().map(|each| each["cause"].as_str().unwrap());
    let causes: Vec<_> = causes.collect();

    fs::write(scratch.path("known"), format!("\u{feff}# seen\r\n{} # ok\r\n", causes.join("\r\n")))
        .unwrap();
    let passed = scratch.json(&format!("{check} --known known"), 0);
    assert_eq!(
        (&passed["programs"], &passed["findings"][0]["known"]),
        (&json!(1500), &json!(true))
    );
    assert!(junit(&scratch).contains(&"skipped".to_owned()));

    fs::write(scratch.path("known"), causes[1..].join("\n")).unwrap();
    assert_eq!(scratch.json(&format!("{check} --known known"), 1)["findings"][0]["known"], false);
    assert!(scratch.run(&format!("{check} --known missing"), 2).1.contains("missing"));
}
