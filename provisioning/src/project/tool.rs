//! Running a language's own tools, whose messages go straight to the terminal.

use std::io::ErrorKind;
use std::path::Path;
use std::process::{Command, ExitStatus, Stdio};

use anyhow::{Result, bail, ensure};

/// Runs `command` to its end, and returns its standard output if it succeeded.
pub fn output(command: &mut Command) -> Result<String> {
    let (status, printed) = run(command)?;
    let verb = command.get_args().next().unwrap_or_default().display();
    let program = Path::new(command.get_program()).file_name().unwrap_or_default().display();
    ensure!(status.success(), "`{program} {verb}` ended with {status}");
    Ok(printed)
}

/// Runs `command` to its end, and returns how that was and its standard output.
pub fn run(command: &mut Command) -> Result<(ExitStatus, String)> {
    let program = command.get_program().to_string_lossy().into_owned();
    match command.stdin(Stdio::null()).stderr(Stdio::inherit()).output() {
        Ok(ended) => Ok((ended.status, String::from_utf8_lossy(&ended.stdout).into_owned())),
        Err(error) if error.kind() == ErrorKind::NotFound => {
            let (language, site) = if program == "go" { ("Go", "go.dev/dl") } else { ("Rust", "rustup.rs") };
            bail!("{program} is not on the PATH; install {language} from https://{site}")
        }
        Err(error) => bail!("cannot run {program}: {error}"),
    }
}

/// The numbers of a version such as `v0.25.3` or `go1.26rc1`, to compare by.
pub fn numbers(version: &str) -> [u64; 3] {
    let digits = version.trim_start_matches(|character: char| !character.is_ascii_digit());
    let release = digits.split(|character: char| !character.is_ascii_digit() && character != '.').next();
    let mut parts = release.unwrap_or_default().split('.').map(|part| part.parse().unwrap_or(0));
    std::array::from_fn(|_| parts.next().unwrap_or(0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_compare_as_numbers() {
        let read = ["v0.9.1", "go1.26rc1\n", "v0.25.3-0.2026-abc", "5.3"].map(numbers);
        assert_eq!(read, [[0, 9, 1], [1, 26, 0], [0, 25, 3], [5, 3, 0]]);
    }
}
