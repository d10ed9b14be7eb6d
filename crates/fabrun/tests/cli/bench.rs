use crate::user;

/// An all-reduce on 16 ranks, whose small message is as much faster as its large one is slower.
fn table(share: f64) -> String {
    let row = |bytes: u64, busbw: f64| {
        let figures = format!("{:.1} {:.2} {busbw:.2} 0", bytes as f64 / busbw / 533.3, busbw / 1.875);
        format!("{bytes} {} float sum -1 {figures} {figures}\n", bytes / 4)
    };
    format!(
        "# size count type redop root time algbw busbw #wrong time algbw busbw #wrong\n{}{}",
        row(1 << 20, 15.0 / share),
        row(2 << 30, 444.0 * share)
    )
}

#[test]
fn a_result_is_shown_beside_the_published_figure() {
    let user = user();
    user.write("half", table(0.5));
    let shown =
        user.run(&["bench", "show", "half", "--machine", "p5.48xlarge", "--svg", "curve.svg"]).exits(0);
    shown.prints("all_reduce on 16 ranks").prints("is 50% of the 444 GB/s published").prints("█");
    assert!(user.read("curve.svg").contains("<polyline"));
    let result = user.json(&["bench", "show", "half", "--json"])["results"][0].clone();
    assert!(
        result["collective"] == "all_reduce" && result["ranks"] == 16 && result["peak_busbw"] == 222.0,
        "{result}"
    );
    user.run(&["bench", "show", "half", "--machine", "p5.48large"])
        .exits(2)
        .says("did you mean `p5.48xlarge`");
    user.run_with_input(&["bench", "show", "-"], "no table").exits(2).says("holds no benchmark result");
}

#[test]
fn only_a_large_size_that_fell_past_the_threshold_fails() {
    let user = user();
    let files = [
        ("old", table(1.0)),
        ("slower", table(0.9)),
        ("faster", table(1.5)),
        ("wrong", table(1.0).replace(" 0\n", " 4\n")),
    ];
    files.iter().for_each(|(name, text)| drop(user.write(name, text)));
    user.run(&["bench", "compare", "old", "slower"]).exits(1).prints("-10.0% slower");
    user.run(&["bench", "compare", "old", "slower", "--threshold", "15"]).exits(0);
    user.run(&["bench", "compare", "old", "faster"]).exits(0);
    user.run(&["bench", "compare", "old", "wrong"]).exits(1).prints("came out wrong");
    let gather = format!("# Collective test starting: all_gather_perf\n{}", table(1.0));
    user.write("both", table(1.0) + &gather);
    user.write("gather", gather);
    user.run(&["bench", "compare", "both", "old"]).exits(1).prints("the new file has no all_gather");
    user.run(&["bench", "compare", "gather", "old"]).exits(2).says("nothing in common");
}
