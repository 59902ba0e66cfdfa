//! Files, paths, flags and streams as people have them. The model's tests have every form of text.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::process::{Command, Stdio};
use std::time::Duration;

use rustix::pty::{OpenptFlags, grantpt, openpt, ptsname, unlockpt};

use crate::scratch::{Scratch, UNEVEN_MEAN, expect_status};

const ONE_GIB: &str = "ulimit -v 1048576";

/// Runs the command from a shell that has first run `limit`.
#[track_caller]
fn run_under(limit: &str, scratch: &Scratch, line: &str, status: i32) -> (String, String) {
    let inner = scratch.command(line);
    let mut shell = Command::new("sh");
    shell.args(["-c", &format!("{limit} && exec \"$0\" \"$@\"")]).current_dir(scratch.path(""));
    expect_status(shell.arg(inner.get_program()).args(inner.get_args()).output().unwrap(), status)
}

#[test]
fn a_file_from_windows_at_any_path_gives_the_same_finding() {
    let scratch = Scratch::with("clean.shard", UNEVEN_MEAN);
    let text = format!("\u{feff}{}# größe", UNEVEN_MEAN.replace('\n', " \r\n"));
    let bytes: Vec<_> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    fs::create_dir(scratch.path("мои программы")).unwrap();
    fs::write(scratch.path("мои программы/平均 値.shard"), bytes).unwrap();

    let [clean, saved] = ["clean.shard", "'мои программы' --out 'نتائج 1'"].map(|rest| {
        scratch.json(&format!("run --inject mean-by-local-size {rest}"), 1)["findings"][0].take()
    });
    assert_eq!((&clean["program"], &clean["message"]), (&saved["program"], &saved["message"]));
    assert_eq!(saved["found_in"][0], "мои программы/平均 値.shard:4");
    scratch.run(saved["replay"].as_str().unwrap().strip_prefix("shardcheck ").unwrap(), 1);
}

#[test]
fn a_misspelled_op_or_keyword_gets_a_suggestion() {
    for (call, meant) in [("meen(x)", "`mean`"), ("mean(x, keepdims=True)", "`keepdim`")] {
        let scratch = Scratch::with("a.shard", &UNEVEN_MEAN.replace("mean(x)", call));
        let (_, err) = scratch.run("run a.shard", 2);
        assert!(err.contains(&format!("did you mean {meant}")), "{err}");
    }
}

#[test]
fn a_file_gets_all_its_mistakes_at_once() {
    let text = "mesh(dp=2)\nx = randn(2, 3)\ny = torch.sort(x)\nz = y + 1\nw = x @ x\n";
    let (_, err) = Scratch::with("a.shard", text).run("run a.shard", 2);
    let headlines: Vec<_> = err.lines().filter(|line| line.starts_with("error")).collect();
    assert!(
        matches!(headlines[..], [first, second] if first.contains("`sort` is not supported") && second.contains("matmul")),
        "{err}"
    );
}

#[test]
fn a_finding_marks_its_expression_in_the_users_text() {
    let text =
        "mesh(dp=2)\nx = torch.arange(3.0, placements=[Shard(0)])\né = 2 * (x + 1).mean() - 1\n";
    let report = Scratch::with("a.shard", text).json("run a.shard --inject mean-by-local-size", 1);
    assert_eq!(
        report["findings"][0]["written"],
        "é = 2 * (x + 1).mean() - 1\n        ^^^^^^^^^^^^^^"
    );
}

#[test]
fn a_time_has_units() {
    for time in ["90s", "10m", "1h30m"] {
        let line = format!("check --random-only --cases 3 --time {time}");
        assert_eq!(Scratch::new().json(&line, 0)["programs"], 3);
    }
    assert!(Scratch::new().run("check --time 90", 2).1.contains("unit"));
}

#[test]
fn each_limit_refuses_under_a_memory_cap() {
    let in_loop = |mesh: &str, before: &str, statement: &str| {
        format!("mesh({mesh})\n{before}for i in range(10):\n    x = {statement}\n")
    };
    let hundred = |call: &str| (0..100).map(|at| format!("x{at} = {call}\n")).collect::<String>();
    let nested = format!("tensor({}1{})", "[".repeat(100_000), "]".repeat(100_000));
    let programs = [
        (in_loop("dp=1", "", &nested), "32"),
        (in_loop("dp=1000000", "", "randn([1])"), "64"),
        (in_loop("dp=1", "", "randn([100000, 100000])"), "16777216"),
        (in_loop("dp=1", "", "Sequential(Linear(4096, 4096), repeat=4096)"), "33554432"),
        (in_loop("dp=64", "", "randn([4000, 3000])"), "would hold"),
        (in_loop("dp=1", &hundred("randn([4000, 4000])"), "neg(x0)"), "would hold"),
        (in_loop("dp=1", &hundred("Sequential(Linear(4000, 4000))"), "randn([1])"), "would hold"),
    ];
    for (program, limit) in programs {
        let scratch = Scratch::with("a.shard", &program);
        for command in ["run", "leak", "bench"] {
            let (_, err) = run_under(ONE_GIB, &scratch, &format!("{command} a.shard"), 2);
            assert!(err.lines().next().unwrap().contains(limit), "{err}");
        }
    }
    let scratch =
        Scratch::with("a.shard", "mesh(dp=1)\nfor i in range(1_000_000_000_000):\n x = randn([1])");
    assert!(run_under(ONE_GIB, &scratch, "run a.shard", 2).1.contains("operations"));
    File::create(scratch.path("a.shard")).unwrap().set_len(1 << 32).unwrap();
    assert!(run_under(ONE_GIB, &scratch, "run a.shard", 2).1.contains("1048576"));
}

#[test]
fn running_out_of_memory_within_the_limits_is_unchecked() {
    let scratch =
        Scratch::with("a.shard", "mesh(dp=64)\nx = full([2000, 2000], 1.0, at=[Partial('sum')])");
    assert!(run_under(ONE_GIB, &scratch, "run a.shard", 3).1.contains("out of memory"));
}

#[test]
fn a_huge_step_count_costs_nothing_in_advance() {
    // Each ends early, by a leak or by an index that step 50 puts out of range.
    let steps = "--steps 1000000000000";
    let leak = format!("leak fsdp-adamw {steps} --inject scalar-spec-leak");
    assert!(run_under(ONE_GIB, &Scratch::new(), &leak, 1).0.contains("error[leak]"));

    let program = "mesh(dp=1)\nw = randn([50, 2])\nfor i in range(9):\n    at = full([1], i)\n    y = embedding(at, w)\n";
    let bench = format!("bench a.shard {steps}");
    let (_, err) = run_under(ONE_GIB, &Scratch::with("a.shard", program), &bench, 2);
    assert!(err.contains("step 50"), "{err}");
}

#[test]
fn an_unwritable_folder_or_a_closed_pipe_gets_a_message() {
    let scratch = Scratch::with("mean.shard", UNEVEN_MEAN);
    assert!(scratch.run("run mean.shard --out mean.shard/out", 2).1.contains("cannot write to"));

    for line in ["run mean.shard", "faults", "completions bash"] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let (_, err) = expect_status(scratch.command(line).stdout(writer).output().unwrap(), 2);
        assert!(err.contains("cannot write to standard output"), "{err}");
    }
}

#[test]
fn a_full_disk_gets_a_message_and_the_last_report_is_spared_but_does_not_stand() {
    let scratch = Scratch::with("mean.shard", UNEVEN_MEAN);
    scratch.run("run mean.shard", 0);
    let earlier = scratch.read("shardcheck-out/report.json");
    // Files can be made, but no byte fits.
    let full = "trap '' XFSZ && ulimit -f 0";
    assert!(run_under(full, &scratch, "run mean.shard", 2).1.contains("cannot write to"));
    assert!(run_under(full, &scratch, "leak fsdp-foreach-uneven", 2).1.contains("cannot write to"));
    let (out, err) = run_under(full, &scratch, "run mean.shard --inject mean-by-local-size", 1);
    assert!(out.contains("y = mean(x)") && err.contains("cannot write to"), "{out}{err}");
    assert_eq!(scratch.read("shardcheck-out/report.json.earlier"), earlier);
    assert_has_no_verdict(&scratch);

    scratch.run("run mean.shard", 0);
    assert!(!scratch.path("shardcheck-out/report.json.earlier").exists());
    let compare = "compare shardcheck-out shardcheck-out --out compared";
    scratch.run(compare, 0);
    run_under(full, &scratch, compare, 2);
    assert!(
        ["comparison.json", "report.md"]
            .iter()
            .all(|it| !scratch.path("compared").join(it).exists())
    );
}

#[track_caller]
fn assert_has_no_verdict(scratch: &Scratch) {
    let files = ["report.json", "junit.xml", "report.md", "report.html"];
    assert!(files.iter().all(|name| !scratch.path("shardcheck-out").join(name).exists()));
    assert!(scratch.run("compare shardcheck-out shardcheck-out", 2).1.contains("did not finish"));
}

#[test]
fn no_verdict_is_left_by_a_run_that_is_killed_or_a_job_that_cannot_start() {
    let scratch = Scratch::with("mean.shard", UNEVEN_MEAN);
    scratch.run("run mean.shard", 0);
    scratch.run("watch -- ./no-such-job", 3);
    assert_has_no_verdict(&scratch);

    scratch.run("run mean.shard", 0);
    let mut child = scratch.command("check --time 1h").spawn().unwrap();
    while scratch.path("shardcheck-out/report.md").exists() {
        std::thread::sleep(Duration::from_millis(10));
    }
    child.kill().and_then(|()| child.wait()).unwrap();
    assert_has_no_verdict(&scratch);
}

#[test]
fn a_second_run_of_a_folder_leaves_out_the_findings_of_the_first() {
    let scratch = Scratch::with("mean.shard", UNEVEN_MEAN);
    scratch.run("run . --inject mean-by-local-size", 1);
    scratch.run("run . --inject mean-by-local-size --out other", 1);
    assert_eq!(scratch.json("run .", 0)["programs"], 1);
    assert_eq!(scratch.json("run other", 0)["programs"], 1);
}

#[test]
fn an_output_folder_that_is_not_text_gets_a_message() {
    let scratch = Scratch::with("mean.shard", UNEVEN_MEAN);
    let output =
        scratch.command("run mean.shard --out").arg(OsStr::from_bytes(b"caf\xe9")).output();
    assert!(expect_status(output.unwrap(), 2).1.contains("not UTF-8"));
}

#[test]
fn endless_files_and_names_get_a_short_refusal() {
    let name = "n".repeat(900_000);
    let scratch = Scratch::with("a.shard", &format!("mesh(dp=1)\ny = neg({name})\n"));
    fs::write(scratch.path("b.json"), format!(r#"{{"version": 1, "verdict": "{name}"}}"#)).unwrap();
    fs::write(scratch.path("c.shard"), UNEVEN_MEAN.replace("y =", &format!("{name} ="))).unwrap();
    for (line, status, said) in [
        ("run a.shard --known /dev/zero", 2, "1048576 bytes"),
        ("compare /dev/zero /dev/zero", 2, "more than"),
        ("check --recall /dev/zero", 2, "more than"),
        ("run a.shard", 2, "nnn"),
        ("compare b.json b.json", 2, "not a report"),
        ("run c.shard --inject mean-by-local-size", 1, "differs from the model"),
    ] {
        let (out, err) = run_under(ONE_GIB, &scratch, line, status);
        let text = out + &err;
        assert!(text.len() < 5000 && text.contains(said), "{line}: {text:.2000}");
    }
}

#[test]
fn an_empty_tensor_costs_no_memory() {
    let calls = [
        "softmax(x, 2)",
        "log_softmax(x, 2)",
        "cumsum(x, 2)",
        "layer_norm(x, [0])",
        "var(x, 0)",
        "gelu(x)",
        "tril(x)",
        "mse_loss(x, x, reduction='none')",
    ];
    for call in calls {
        let x = "x = randn([4096, 4096, 0], requires_grad=True)";
        let scratch =
            Scratch::with("a.shard", &format!("mesh(dp=2)\n{x}\ny = {call}\nbackward(y, y)\n"));
        run_under("ulimit -d 200000", &scratch, "run a.shard", 0);
    }
}

#[test]
fn a_terminal_gets_colour_unless_no_color_is_set() {
    let scratch = Scratch::with("mean.shard", UNEVEN_MEAN);
    let is_coloured = |no_color: &str| {
        let near = openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY).unwrap();
        grantpt(&near).and_then(|()| unlockpt(&near)).unwrap();
        let name = ptsname(&near, Vec::new()).unwrap().into_string().unwrap();
        let mut child = scratch
            .command("run mean.shard --inject mean-by-local-size")
            .env_clear()
            .envs([("TERM", "xterm"), ("NO_COLOR", no_color)])
            .stdout(File::options().write(true).open(name).unwrap())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        let mut text = String::new();
        // It ends with an error once the other side is closed.
        _ = File::from(near).read_to_string(&mut text);
        assert!(child.wait().unwrap().code() == Some(1) && text.contains("error[value]"), "{text}");
        text.contains('\x1b')
    };
    assert_eq!(["", "1"].map(is_coloured), [true, false]);
}

#[test]
fn bash_completes_commands_flags_and_values() {
    let scratch = Scratch::new();
    fs::write(scratch.path("script"), scratch.run("completions bash", 0).0).unwrap();
    for (typed, offered) in
        [("wat", "watch\n"), ("check --rand", "--random-only\n"), ("check --target to", "torch\n")]
    {
        let complete = format!(
            "source ./script; COMP_WORDS=(shardcheck {typed}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1)); \
             _shardcheck shardcheck \"${{COMP_WORDS[@]:COMP_CWORD}}\" \"${{COMP_WORDS[COMP_CWORD - 1]}}\"; \
             echo \"${{COMPREPLY[@]}}\""
        );
        let bash =
            Command::new("bash").args(["-c", &complete]).current_dir(scratch.path("")).output();
        assert_eq!(expect_status(bash.unwrap(), 0).0, offered);
    }
}
