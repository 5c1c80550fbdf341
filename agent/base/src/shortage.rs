//! Errors that say nothing about a file, only that the machine is short of descriptors, processes or memory.

use std::io::{self, ErrorKind};
use std::time::Duration;

/// `ENFILE` and `EMFILE`, for which the standard library has no kind.
const OUT_OF_DESCRIPTORS: [i32; 2] = [23, 24];

/// Whether the same call may well succeed in a moment.
pub fn is_shortage(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::OutOfMemory | ErrorKind::WouldBlock)
        || error.raw_os_error().is_some_and(|code| OUT_OF_DESCRIPTORS.contains(&code))
}

/// Repeats `call` for as long as it fails for a shortage. It blocks.
pub fn wait_out<T>(mut call: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    loop {
        match call() {
            Err(error) if is_shortage(&error) => std::thread::sleep(Duration::from_millis(20)),
            outcome => return outcome,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_shortage_is_waited_out() {
        let mut errors = [24, 12, 5, 24].map(io::Error::from_raw_os_error).into_iter();
        assert_eq!(wait_out(|| Err::<(), _>(errors.next().unwrap())).unwrap_err().raw_os_error(), Some(5));
    }
}
