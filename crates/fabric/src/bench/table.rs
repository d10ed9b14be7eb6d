//! nccl-tests' table, in every layout. The header says which columns there are; a row with no header
//! is taken to have the usual ones.

use fabrun_protocol::bench::{BenchResult, BenchRow};

use super::sweep::{Operation, Sweep};

const MAX_RESULTS: usize = 256;
const MAX_LINE_BYTES: usize = 4096;

struct Layout {
    has_reduction: bool,
    has_root: bool,
    /// How many columns the out-of-place half has, from `time` on.
    half: usize,
    /// Before 2.13 the fourth was the largest rounding error, and not a count.
    counts_wrong: bool,
}

#[derive(Default)]
pub struct TableReader {
    results: Vec<BenchResult>,
    sweep: Sweep,
    layout: Option<Layout>,
    /// A row that a log message has cut in two, waiting for its second part.
    partial_row: String,
}

impl TableReader {
    /// Says whether the line was a table's header or a row.
    pub fn read(&mut self, line: &str) -> bool {
        if line.len() > MAX_LINE_BYTES {
            return false;
        }
        // Some launchers leave no space after their label.
        let unlabelled =
            line.rsplit_once(">:").or_else(|| line.rsplit_once("]:")).map_or(line, |(_, rest)| rest);
        let words: Vec<_> = unlabelled.split_whitespace().collect();
        let from = |first: &str| {
            words.iter().position(|word| word.trim_start_matches('#') == first).map(|at| &words[at..])
        };
        if let Some(["Collective", "test", "starting:", program, ..]) = from("Collective") {
            self.close();
            self.sweep.name(program);
        } else if from("nThread").is_some() || matches!(from("Using"), Some([_, "devices"])) {
            self.close();
        } else if let Some(device) = from("Rank").filter(|words| words.contains(&"Pid")) {
            self.read_device(device);
        } else if let Some(header) = from("size").filter(|words| words.contains(&"busbw")) {
            self.close();
            self.layout = Layout::of(header);
            return true;
        } else if let Some(["Out", "of", "bounds", "values", ":", count, ..]) = from("Out") {
            if self.sweep.result.wrong <= Some(0) {
                self.sweep.add_wrong(count.parse().ok());
            }
            self.close();
        } else {
            return self.read_row(&words) || self.rejoin_row(&words);
        }
        false
    }

    pub fn finish(mut self) -> Vec<BenchResult> {
        self.close();
        self.results
    }

    /// What has been read of a run that has no rows yet stays, for the rows to come.
    fn close(&mut self) {
        if !self.sweep.result.rows.is_empty() {
            self.layout = None;
            let result = std::mem::take(&mut self.sweep).finish();
            self.results.extend(result.filter(|_| self.results.len() < MAX_RESULTS));
        }
    }

    /// `Rank R [Group G] Pid P on HOST device D [BUS] NAME`.
    fn read_device(&mut self, words: &[&str]) -> Option<()> {
        let after = |key: &str| words.iter().position(|word| *word == key).map(|at| &words[at + 1..]);
        let group = after("Group").and_then(|rest| rest.first()?.parse().ok()).unwrap_or(0);
        let gpu = after("device")?.get(2..)?.join(" ");
        self.close();
        self.sweep.add_device(words.get(1)?.parse().ok()?, group, after("on")?.first()?, &gpu);
        Some(())
    }

    fn read_row(&mut self, words: &[&str]) -> bool {
        let row = row_start(words).and_then(|start| parse_row(&words[start..], self.layout.as_ref()));
        row.map(|(row, operation)| self.sweep.add_row(row, operation)).is_some()
    }

    /// nccl-tests prints a row in three parts, and NCCL may log between them.
    fn rejoin_row(&mut self, words: &[&str]) -> bool {
        if let Some(start) = row_start(words) {
            let figures = leading_figures(&words[start + 4..]).len();
            self.partial_row = words[start..start + 4 + figures].join(" ");
            return false;
        }
        let label = usize::from(words.first().is_some_and(|word| word.ends_with(':')));
        let figures = leading_figures(&words[label..]);
        if self.partial_row.is_empty() || figures.len() < 4 {
            return false;
        }
        let row = format!("{} {}", std::mem::take(&mut self.partial_row), figures.join(" "));
        let is_whole = self.read_row(&row.split(' ').collect::<Vec<_>>());
        if !is_whole && row.len() < MAX_LINE_BYTES {
            self.partial_row = row;
        }
        is_whole
    }
}

impl Layout {
    fn of(header: &[&str]) -> Option<Self> {
        let mut times = (0..header.len()).filter(|at| matches!(header[*at], "time" | "cputime"));
        let (first, second) = (times.next()?, times.next()?);
        Some(Self {
            has_reduction: header.contains(&"redop"),
            has_root: header.contains(&"root"),
            half: second - first,
            counts_wrong: !header.contains(&"error"),
        })
    }
}

fn leading_figures<'a>(words: &'a [&'a str]) -> &'a [&'a str] {
    &words[..words.iter().take_while(|word| **word == "N/A" || word.parse::<f64>().is_ok()).count()]
}

/// Where `SIZE COUNT TYPE` stands, after any label.
fn row_start(words: &[&str]) -> Option<usize> {
    let is_type = |word: &str| {
        ["float", "double", "half", "bfloat", "int", "uint", "f8"].iter().any(|name| word.starts_with(name))
    };
    words
        .windows(4)
        .position(|row| row[0].parse::<u64>().is_ok() && row[1].parse::<u64>().is_ok() && is_type(row[2]))
}

fn parse_row(words: &[&str], layout: Option<&Layout>) -> Option<(BenchRow, Operation)> {
    let (&[size, count, data_type], mut rest) = words.split_first_chunk()?;
    let named = rest.first().filter(|word| word.starts_with(char::is_alphabetic));
    rest = &rest[usize::from(named.is_some())..];
    let figures = leading_figures(rest).len();
    let has_root = layout.map_or(figures % 4 == 1, |layout| layout.has_root);
    let root = if has_root { Some(rest.split_off_first()?.parse().ok()?) } else { None };
    let half = layout.map_or(if figures >= 16 { 8 } else { 4 }, |layout| layout.half);
    // A row that was cut short may end in part of a number.
    let (outside, inside) = (rest.get(..4)?, rest.get(half..half + 4)?);
    let figure = |word: &str| word.parse().ok().filter(|figure: &f64| figure.is_finite() && *figure >= 0.0);
    let counts_wrong = layout.map_or(!outside[3].contains("e-"), |layout| layout.counts_wrong);
    let row = BenchRow {
        bytes: size.parse().ok()?,
        microseconds: figure(outside[0])?,
        algbw: figure(outside[1])?,
        busbw: figure(outside[2])?,
        in_place_busbw: Some(figure(inside[2])?),
    };
    let has_reduction = layout.is_some_and(|layout| layout.has_reduction);
    let operation = Operation {
        count: count.parse().ok()?,
        data_type: data_type.to_owned(),
        reduction: named.copied().or(has_reduction.then_some("")).map(str::to_owned),
        root,
        wrong: [outside[3], inside[3]]
            .map(|word| figure(word).filter(|_| counts_wrong).map(|wrong| wrong as u64)),
    };
    Some((row, operation))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use crate::bench::{from_json, from_text};

    /// A header, and the row for 1 GiB on 16 ranks with `BUS` for its bandwidth.
    const LAYOUTS: [(&str, &str); 5] = [
        (
            "size count type redop time algbw busbw error time algbw busbw error",
            "sum 5 ALG BUS 2e-07 5 1.00 1.88 2e-07",
        ),
        (
            "size count type redop root time algbw busbw #wrong time algbw busbw #wrong",
            "sum -1 5 ALG BUS 0 5 1.00 1.88 0",
        ),
        (
            "size count type redop root cputime algbw busbw #wrong cputime algbw busbw #wrong timestamp",
            "sum -1 1.2e+07 ALG BUS N/A 5 1.00 1.88 N/A 2026-01-01 10:00:00",
        ),
        (
            "size count type redop root time algbw busbw #wrong i_min i_max i_p99 i_cv% time algbw busbw #wrong i_min i_max i_p99 i_cv%",
            "sum -1 5 ALG BUS 0 4 6 6 0.5 5 1.00 1.88 0 4 6 6 0.5",
        ),
        ("", "sum -1 5 ALG BUS 0 5 1.00 1.88 0"),
    ];

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn any_layout_and_label_gives_the_result_or_none(
            (header, row) in prop::sample::select(&LAYOUTS[..]),
            label in prop::sample::select(&["", " 0: ", "[1,0]<stdout>:", "[0] ", "[pod/a/b] 2026-01-01T10:00:00Z "][..]),
            algbw in 10..400u32,
            cut: prop::sample::Index,
        ) {
            let busbw = (f64::from(algbw) * 187.5).round() / 100.0;
            let row = row.replace("ALG", &algbw.to_string()).replace("BUS", &busbw.to_string());
            let text = format!("{label}# {header}\n{label}1073741824 268435456 float {row}\n");
            let [result] = &from_text(&text)[..] else { panic!("{text}") };
            prop_assert_eq!((&*result.collective, result.ranks, result.peak_busbw), ("all_reduce", Some(16), busbw));
            prop_assert_eq!((result.rows[0].in_place_busbw, result.wrong.unwrap_or(0)), (Some(1.88), 0));
            prop_assert!(from_text(&text[..cut.index(text.len())]).iter().all(|result| result.peak_busbw == busbw));
        }
    }

    #[test]
    fn a_row_that_nccl_logged_into_is_mended() {
        let results = from_text(
            "8 2 float sum -1 node:1:2 [0] NCCL INFO Connected all rings\nnode:1:2 [0] NCCL INFO more\n 20 0.5 0.9 0 21 0.4 0.8 3\n",
        );
        assert_eq!((results[0].peak_busbw, results[0].wrong), (0.9, Some(3)));
    }

    #[test]
    fn the_json_report_is_read() {
        let report = br#"{"args": ["./build/all_gather_perf_mpi"],
            "config": {"devices": [{"rank": 0, "group": 0, "hostname": "a", "device_info": "H"}, {"rank": 1, "group": 0, "hostname": "b"}]},
            "results": [{"size": 64, "count": 8, "type": "float", "redop": "none", "root": "    -1",
                         "out_of_place": {"time": 2.0, "alg_bw": 4.0, "bus_bw": 2.0, "nwrong": 0.0}, "in_place": {"bus_bw": 3.0, "nwrong": null}}]}"#;
        let [result] = &from_json(report).unwrap()[..] else { panic!() };
        assert_eq!(
            (&*result.collective, result.ranks, result.nodes, result.peak_busbw),
            ("all_gather", Some(2), Some(2), 2.0)
        );
    }
}
