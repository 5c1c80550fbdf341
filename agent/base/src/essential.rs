//! Threads and tasks that the process cannot do without.

use std::io::{self, Write};

/// The exit status after an essential part has panicked: `EX_SOFTWARE`.
const FAILED: i32 = 70;

/// Ends the process if a panic unwinds past it. systemd then starts it again, which is better than a process that
/// looks healthy and does nothing.
pub struct Essential(pub &'static str);

impl Drop for Essential {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let _ = writeln!(io::stderr(), "hibernald: {} failed", self.0);
            std::process::exit(FAILED);
        }
    }
}

/// Runs `task`, and ends the process if it panics. It can be cancelled.
pub async fn essential<T>(name: &'static str, task: impl Future<Output = T>) -> T {
    let mut task = std::pin::pin!(task);
    std::future::poll_fn(|cx| {
        let _essential = Essential(name);
        task.as_mut().poll(cx)
    })
    .await
}

#[cfg(test)]
mod tests {
    use std::process::Command;
    use std::task::{Context, Waker};

    use super::*;

    #[test]
    fn a_panic_ends_the_process_and_a_return_does_not() {
        if std::env::var_os("AS_CHILD").is_some() {
            for (name, fails) in [("one", false), ("two", true)] {
                let task = std::pin::pin!(essential(name, async { assert!(!fails) }));
                assert!(task.poll(&mut Context::from_waker(Waker::noop())).is_ready());
            }
        }
        let mut child = Command::new(std::env::current_exe().unwrap());
        let output = child.arg("a_panic_ends_the_process").env("AS_CHILD", "1").output().unwrap();
        assert_eq!((output.status.code(), &output.stderr[..]), (Some(FAILED), &b"hibernald: two failed\n"[..]));
    }
}
