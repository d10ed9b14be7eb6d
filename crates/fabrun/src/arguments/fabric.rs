//! The flags of the commands that test a fabric and read its logs.

use std::path::PathBuf;

use clap::{Args, Subcommand};
use fabrun_protocol::check::Method;
use fabrun_spec::Gpu;

use super::{Format, shorthand, word};

#[derive(Args)]
pub struct Check {
    /// A fleet; or `slurm` or `kubernetes`, to test nodes that the scheduler grants
    #[arg(required_unless_present = "backend")]
    pub fleet: Option<String>,
    /// The same as naming the scheduler
    #[arg(short, long, conflicts_with = "fleet", value_parser = ["slurm", "kubernetes"], hide_short_help = true)]
    pub backend: Option<String>,
    /// How many nodes to ask a scheduler for [default: the task's, or 2]
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(u32).range(1..))]
    pub nodes: Option<u32>,
    /// The GPUs to ask a scheduler for, such as `H100:8` [default: the task's, or all of a node's]
    #[arg(long, value_name = "SPEC", value_parser = shorthand::<Gpu>)]
    pub gpu: Option<Gpu>,
    /// The Slurm cluster, or the context of Kubernetes
    #[arg(short, long)]
    pub region: Option<String>,
    /// Test in this task's image or environment; its commands are not run
    #[arg(short, long, value_name = "TASK")]
    pub file: Option<PathBuf>,
    /// Test in this image, or in the one that this image file builds
    #[arg(long)]
    pub image: Option<String>,
    /// Set a variable; with no value, pass on your own
    #[arg(short, long, value_name = "NAME[=VALUE]")]
    pub env: Vec<String>,
    /// `pytorch`, `nccl-tests`, `mpi`, `gloo` or `tcp` [default: the first that every node has]
    #[arg(long, value_parser = word::<Method>)]
    pub method: Option<Method>,
    /// Also list each node's hardware, each pair's result, and the pairs that were not tested
    #[arg(short, long)]
    pub verbose: bool,
    #[command(flatten)]
    pub format: Format,
}

#[derive(Args)]
pub struct Diagnose {
    /// A run, or the logs of one job: files, gzipped or not, or folders; `-` is standard input
    #[arg(required = true, value_name = "RUN|LOG")]
    pub targets: Vec<PathBuf>,
    /// This attempt of the run, counted from 1 [default: the latest]
    #[arg(long, value_name = "N")]
    pub attempt: Option<u32>,
    #[command(flatten)]
    pub format: Format,
}

#[derive(Args)]
pub struct Metrics {
    /// The run's name or id
    pub run: String,
    #[command(flatten)]
    pub listing: super::Listing,
}

#[derive(Args)]
pub struct Bench {
    #[command(subcommand)]
    pub action: BenchAction,
    /// Also draw the bandwidth curves in this file
    #[arg(long, global = true, value_name = "FILE")]
    pub svg: Option<PathBuf>,
    /// The machine whose published figures to compare with, such as `p5.48xlarge`
    #[arg(long, global = true, value_name = "TYPE")]
    pub machine: Option<String>,
    #[command(flatten)]
    pub format: Format,
}

#[derive(Subcommand)]
pub enum BenchAction {
    /// Show the output of nccl-tests, or of `check --json`; `-` is standard input
    Show { file: PathBuf },
    /// Compare two such files, or the step times of two runs, and exit with 1 if the new one is slower
    Compare {
        old: PathBuf,
        new: PathBuf,
        /// By how much the bandwidth at a large size may fall, or the median step may grow
        #[arg(long, value_name = "PERCENT", default_value = "5", value_parser = percent)]
        threshold: f64,
    },
}

fn percent(text: &str) -> Result<f64, &'static str> {
    let number = text.trim_end_matches('%').parse().ok();
    number.filter(|percent| (0.0..=100.0).contains(percent)).ok_or("write a number from 0 to 100")
}
