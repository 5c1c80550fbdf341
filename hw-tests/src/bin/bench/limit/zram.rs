//! A zram swap device of the benchmark's own. While it exists, the whole machine may swap to it.

use std::fs;
use std::process::Command;

use anyhow::{Context, Result};
use hibernal_hw_tests::output;

/// Dropping it takes the swap away again.
pub struct Zram {
    pub number: u32,
}

impl Zram {
    pub async fn create() -> Result<Self> {
        let added = fs::read_to_string("/sys/class/zram-control/hot_add");
        let added =
            added.context("cannot add a zram device; load the module and run as root, or leave zram out of --sides")?;
        let zram = Self { number: added.trim().parse()? };
        // Of the usual algorithms, zstd leaves the most memory.
        for (setting, value) in [("comp_algorithm", "zstd"), ("disksize", "4G")] {
            let file = format!("/sys/block/zram{}/{setting}", zram.number);
            fs::write(&file, value).with_context(|| format!("cannot write {value} to {file}"))?;
        }
        output(zram.command("mkswap")).await?;
        let mut enable = zram.command("swapon");
        enable.arg("--priority=32767");
        output(enable).await?;
        Ok(zram)
    }

    fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.arg(format!("/dev/zram{}", self.number));
        command
    }
}

impl Drop for Zram {
    fn drop(&mut self) {
        let _ = self.command("swapoff").output();
        if let Err(error) = fs::write("/sys/class/zram-control/hot_remove", self.number.to_string()) {
            eprintln!("bench: cannot remove /dev/zram{}: {error}", self.number);
        }
    }
}

/// The RAM that the device `number` takes for each byte that is swapped to it.
pub fn ram_per_byte(number: u32) -> Result<f64> {
    let stat = fs::read_to_string(format!("/sys/block/zram{number}/mm_stat"))?;
    let field = |index| anyhow::Ok(stat.split_whitespace().nth(index).context("mm_stat is short")?.parse::<f64>()?);
    Ok((field(2)? / field(0)?.max(1.0)).min(1.0))
}
