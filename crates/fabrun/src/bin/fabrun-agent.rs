//! Only `fabrun agent`, at a small part of the size. Every host and pod needs a copy of the agent, and a server
//! that finds this beside itself sends this one instead.

#[cfg(target_os = "linux")]
#[path = "../static_libc.rs"]
mod static_libc;

#[cfg(target_os = "linux")]
fn main() {
    static_libc::keep_to_built_in_name_services();
    #[derive(clap::Parser)]
    enum Command {
        /// What fabrun runs on nodes
        #[command(subcommand)]
        Agent(fabrun_agent::Role),
    }
    let Command::Agent(role) = clap::Parser::parse();
    std::process::exit(fabrun_agent::run(role).unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        1
    }));
}

#[cfg(not(target_os = "linux"))]
fn main() -> std::process::ExitCode {
    eprintln!("error: jobs run only on Linux");
    std::process::ExitCode::FAILURE
}
