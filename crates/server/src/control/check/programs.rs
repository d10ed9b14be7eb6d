//! The commands that a check runs in its jobs. Each all-reduce prints nccl-tests' table.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::time::Duration;

use fabrun_host::job_shell::HELPER;
use fabrun_protocol::check::Method;
use fabrun_protocol::job::Variables;

use super::gang::Member;

const LIMIT_SECONDS: u64 = 180;
/// Past the time at which a test is killed on its node.
pub const TIMEOUT: Duration = Duration::from_secs(LIMIT_SECONDS + 15);
const LEAST_GPU_BYTES: u64 = 8 << 20;
/// Where no figure has been published for a size.
pub const USUAL_GPU_BYTES: u64 = 1 << 30;
const CPU_BYTES: (u64, u64) = (1 << 20, 16 << 20);

/// The program comes in a variable, so that nothing has to be written where the job may not write.
const PYTHON: &str = r#""$python" -c 'import os; exec(os.environ["FABRUN_CHECK_PROGRAM"])'"#;
const FIND_PROGRAMS: &str = r#"python=$(command -v python || command -v python3)
PATH=$PATH:/opt/nccl-tests/build:/opt/nccl_tests/build:/usr/local/gib/bin:/opt/amazon/openmpi/bin:/usr/local/mpi/bin
perf=$(command -v all_reduce_perf_mpi || command -v all_reduce_perf)"#;

pub fn variables() -> Variables {
    // With no file named, NCCL logs to the test's output.
    [("FABRUN_CHECK_PROGRAM", include_str!("all_reduce.py")), ("NCCL_DEBUG_FILE", "")]
        .map(|(name, value)| (name.to_owned(), value.to_owned()))
        .into()
}

/// Prints `method NAME` for each that the job has.
pub fn detect() -> String {
    format!(
        r#"{FIND_PROGRAMS}
mpirun --version 2>&1 | grep -qE 'Open ?(MPI|RTE)' && mpi=mpi
[ -z "$mpi" ] || [ -z "$perf" ] || echo method nccl-tests
[ -z "$python" ] || timeout {LIMIT_SECONDS} {PYTHON} detect $mpi"#
    )
}

/// A library that runs on CPUs gets one rank on each node.
pub fn ranks_on(method: Method, member: &Member) -> u32 {
    if method.uses_nccl() { member.placed.gpus.len() as u32 } else { 1 }
}

fn quoted(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}

/// What to run on each of these members, of which the first leads. Under mpirun, the others get nothing.
/// `gpu_bytes` is the largest message for NCCL.
pub fn test(method: Method, members: &[&Member], gpu_bytes: u64, nccl_level: &str) -> Vec<String> {
    let leader = SocketAddr::new(members[0].placed.address, members[0].ports.master.unwrap_or(0));
    let world: u32 = members.iter().map(|member| ranks_on(method, member)).sum();
    let (least, most) = if method.uses_nccl() { (LEAST_GPU_BYTES, gpu_bytes) } else { CPU_BYTES };
    let prelude = format!(
        "{FIND_PROGRAMS}\nexport NCCL_DEBUG={nccl_level} NCCL_DEBUG_SUBSYS=INIT,ENV OMP_NUM_THREADS=1\n"
    );
    let limited = format!("timeout -k 5 {LIMIT_SECONDS}");
    let own_program = format!("{PYTHON} {method} {world} {least} {most}");
    match method {
        Method::Tcp => ["--listen", ""].map(|role| format!("{HELPER} probe stream '{leader}' {role}")).into(),
        Method::Pytorch | Method::Gloo => {
            let mut next_rank = 0;
            let on_node = |member: &&Member| {
                let (first, count) = (next_rank, ranks_on(method, member));
                next_rank += count;
                let start = |local| {
                    let rank = first + local;
                    format!("RANK={rank} LOCAL_RANK={local} {limited} {own_program} & ranks=\"$ranks $!\"\n")
                };
                format!(
                    "{prelude}export MASTER_ADDR={} MASTER_PORT={} WORLD_SIZE={world}\nranks= code=0\n{}for rank in $ranks; do wait $rank || code=$?; done\nexit $code",
                    leader.ip(),
                    leader.port(),
                    (0..count).map(start).collect::<String>()
                )
            };
            members.iter().map(on_node).collect()
        }
        Method::NcclTests | Method::Mpi => {
            let hosts: Vec<_> = members
                .iter()
                .map(|member| format!("{}:{}", member.placed.address, ranks_on(method, member)))
                .collect();
            let interfaces = members.iter().filter_map(|member| member.placed.interface.as_deref());
            let interfaces = Vec::from_iter(BTreeSet::from_iter(interfaces));
            // MPI keeps to TCP, so that the fabric's counters count only NCCL.
            let network = match quoted(&interfaces.join(",")) {
                _ if interfaces.is_empty() => String::new(),
                names => format!("--mca btl_tcp_if_include {names} --mca oob_tcp_if_include {names}"),
            };
            let program = match method {
                Method::Mpi => own_program,
                _ => format!("\"$perf\" -b {least} -e {most} -f 2 -g 1 -w 3 -n 10 -c 1"),
            };
            vec![format!(
                "{prelude}unset OMPI_MCA_btl_tcp_if_exclude OMPI_MCA_oob_tcp_if_exclude\n\
                 {limited} \"$(command -v mpirun)\" --host '{}' -np {world} --wdir / --bind-to none --mca pml ob1 --mca btl self,tcp {network} \
                 --mca plm_rsh_no_tree_spawn 1 --mca mpi_yield_when_idle 1 -x NCCL_DEBUG -x NCCL_DEBUG_SUBSYS {program}",
                hosts.join(",")
            )]
        }
    }
}
