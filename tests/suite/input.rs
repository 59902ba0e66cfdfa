//! Files, paths, flags and streams as people have them. The model's tests have every form of text.

use std::fs::{self, File};
use std::io::Read;
use std::process::{Command, Stdio};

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
fn a_full_disk_gets_a_message_and_spares_the_last_report() {
    let scratch = Scratch::with("mean.shard", UNEVEN_MEAN);
    scratch.run("run mean.shard", 0);
    let earlier = scratch.read("shardcheck-out/report.json");
    // Files can be made, but no byte fits.
    let full = "trap '' XFSZ && ulimit -f 0";
    assert!(run_under(full, &scratch, "run mean.shard", 2).1.contains("cannot write to"));
    assert!(run_under(full, &scratch, "leak fsdp-foreach-uneven", 2).1.contains("cannot write to"));
    let (out, err) = run_under(full, &scratch, "run mean.shard --inject mean-by-local-size", 1);
    assert!(out.contains("y = mean(x)") && err.contains("cannot write to"), "{out}{err}");
    assert_eq!(scratch.read("shardcheck-out/report.json"), earlier);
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
