//! Namespaces of a test's own: a network, for what needs an address that is not loopback, and private folders.

use std::env;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::{output, tool};

/// The address of the machine inside [`isolated`].
pub const ADDRESS: &str = "192.0.2.1";
/// Its second address.
pub const OTHER_ADDRESS: &str = "192.0.2.2";

fn with_sbin() -> Result<String> {
    Ok(env::var("PATH")? + ":/usr/sbin:/sbin")
}

/// Gives a new network namespace its loopback and both addresses.
pub async fn bring_up_network() -> Result<()> {
    let ip = async |args: &[&str]| {
        let mut command = Command::new("ip");
        command.args(args).env("PATH", with_sbin()?);
        output(command).await
    };
    ip(&["link", "set", "lo", "up"]).await?;
    for address in [ADDRESS, OTHER_ADDRESS] {
        ip(&["address", "add", address, "dev", "lo"]).await?;
    }
    Ok(())
}

/// Runs the calling test again, in new user and network namespaces, and there runs `test`.
pub async fn isolated<T: AsyncFnOnce() -> Result<()>>(test: T) -> Result<()> {
    const INSIDE: &str = "HIBERNAL_TEST_ISOLATED";
    if env::var_os(INSIDE).is_some() {
        bring_up_network().await?;
        return test().await;
    }
    // Nothing can be installed from inside.
    for name in ["etcd", "kube-apiserver", "kubectl"] {
        tool(name).await?;
    }
    // The closure's type is named `CRATE::MODULE::TEST::{{closure}}…`.
    let name = std::any::type_name::<T>().split("::").skip(1).take(2).collect::<Vec<_>>().join("::");
    let program = env::current_exe()?;
    let program = program.to_str().context("the test's path is not UTF-8")?;
    let args = ["--map-root-user", "--net", program, "--exact", &name, "--include-ignored", "--nocapture"];
    let mut command = Command::new("unshare");
    command.args(args).env(INSIDE, "1").env("HIBERNAL_CONTROL_PLANE", "kube-apiserver").env("PATH", with_sbin()?);
    let printed = output(command).await?;
    print!("{printed}");
    ensure!(printed.contains(" 1 passed"), "no test is named {name}");
    Ok(())
}

/// `program`, which finds `folder` empty and leaves the machine's own as it is.
pub(crate) fn with_private_folder(folder: &Path, program: &str) -> Command {
    let mut command = Command::new("unshare");
    command.args((!rustix::process::geteuid().is_root()).then_some("--map-root-user"));
    command.args(["--mount", "sh", "-c", r#"mkdir -p "$0" && mount -t tmpfs tmpfs "$0" && exec "$@""#]);
    command.arg(folder).arg(program);
    command
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_a_program_does_to_a_private_folder_stays_there() {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("k3s.yaml");
        std::fs::write(&file, "the machine's").unwrap();
        assert!(with_private_folder(folder.path(), "ln").args(["-sf", "other"]).arg(&file).status().unwrap().success());
        assert_eq!(std::fs::read_to_string(file).unwrap(), "the machine's");
    }
}
