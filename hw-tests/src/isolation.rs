//! A network of a test's own, for what needs an address that is not loopback.

use std::env;
use std::ffi::OsStr;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::{output, tool};

/// The address of the machine inside [`isolated`].
pub const ADDRESS: &str = "192.0.2.1";
/// Its second address.
pub const OTHER_ADDRESS: &str = "192.0.2.2";

/// Runs the calling test again, in new user and network namespaces, and there runs `test`.
pub async fn isolated<T: AsyncFnOnce() -> Result<()>>(test: T) -> Result<()> {
    const INSIDE: &str = "HIBERNAL_TEST_ISOLATED";
    let run = async |program: &OsStr, args: &[&str]| {
        let mut command = Command::new(program);
        command.args(args).env(INSIDE, "1").env("HIBERNAL_CONTROL_PLANE", "kube-apiserver");
        command.env("PATH", env::var("PATH")? + ":/usr/sbin:/sbin");
        output(command).await
    };
    if env::var_os(INSIDE).is_some() {
        run("ip".as_ref(), &["link", "set", "lo", "up"]).await?;
        for address in [ADDRESS, OTHER_ADDRESS] {
            run("ip".as_ref(), &["address", "add", address, "dev", "lo"]).await?;
        }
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
    let printed = run("unshare".as_ref(), &args).await?;
    print!("{printed}");
    ensure!(printed.contains(" 1 passed"), "no test is named {name}");
    Ok(())
}
