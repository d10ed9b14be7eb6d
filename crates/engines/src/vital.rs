//! Tasks that the server cannot do without.

use std::panic::AssertUnwindSafe;

use futures_util::FutureExt;
use tokio::task::JoinHandle;

/// The exit code that Rust uses after a panic.
const EXIT_CODE: i32 = 101;

/// Exits the process if `work` panics. A half-dead server would keep its standby from taking over, while a
/// new one resumes from the database, and jobs keep running meanwhile.
pub fn spawn_vital<T: Send + 'static>(work: impl Future<Output = T> + Send + 'static) -> JoinHandle<T> {
    tokio::spawn(AssertUnwindSafe(work).catch_unwind().map(|result| {
        result.unwrap_or_else(|_| {
            tracing::error!("the server exits because of this fault in fabrun; jobs go on");
            std::process::exit(EXIT_CODE)
        })
    }))
}

#[cfg(test)]
mod tests {
    #[tokio::test]
    async fn a_panic_ends_the_process() {
        const IN_CHILD: &str = "FABRUN_TEST_PANICS";
        if std::env::var_os(IN_CHILD).is_some() {
            return drop(super::spawn_vital(async { panic!() }).await);
        }
        let mut child = std::process::Command::new(std::env::current_exe().unwrap());
        let ended = child.arg("a_panic_ends_the_process").env(IN_CHILD, "1").output().unwrap();
        assert_eq!(ended.status.code(), Some(super::EXIT_CODE));
    }
}
