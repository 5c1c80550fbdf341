//! `hibernal os bundle`: an image's root file system as a signed RAUC bundle.

use std::fs::{self, File};
use std::io::{self, Read, Seek};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use hibernal_base::file::folder_of;
use hibernal_bundle::os::{EXTENSION, IMAGE_FILE, RELEASE_FILE, Release, check_board};
use indicatif::HumanBytes;

use super::folder::FleetFlag;
use super::image::Image;
use crate::terminal;

/// Make a signed OS update from a built image. Needs rauc and squashfs-tools
#[derive(clap::Args)]
pub struct Args {
    /// The image, as for `hibernal flash`
    image: PathBuf,
    /// The file to write [default: hibernal-BOARD-VERSION.raucb]
    #[arg(long, value_name = "FILE.raucb")]
    out: Option<PathBuf>,
}

/// Writes the update, whole or not at all.
pub fn run(fleet: &FleetFlag, args: &Args) -> Result<()> {
    let (key, certificate) = fleet.open()?.update_identity();
    for file in [&key, &certificate] {
        ensure!(file.is_file(), "{} is missing; `hibernal init` gives an older fleet one", file.display());
    }
    let named =
        args.out.as_ref().is_none_or(|out| out.extension().is_some_and(|end| end.eq_ignore_ascii_case(EXTENSION)));
    ensure!(named, "--out must end in .{EXTENSION}, or devices will not see it on a stick");
    let mut image = Image::open(&args.image)?;
    let folder = args.out.as_deref().map_or(Path::new("."), folder_of);
    // Absolute, so that no tool takes a name for a flag.
    let work = tempfile::Builder::new().prefix(".hibernal").tempdir_in(std::path::absolute(folder)?);
    let work = work.with_context(|| format!("cannot write in {}", folder.display()))?;
    let (content, bundle) = (work.path().join("content"), work.path().join("update.raucb"));
    fs::create_dir(&content)?;

    let _working = terminal::spinner("signing");
    let root = content.join(IMAGE_FILE);
    let unusable = || format!("cannot make an update from {}", args.image.display());
    copy_squashfs(image.first_slot()?, &root).with_context(unusable)?;
    let release = release_of(&root).with_context(unusable)?;
    let manifest =
        format!("{}\n[bundle]\nformat=verity\n\n[image.root]\nfilename={IMAGE_FILE}\n", release.to_manifest());
    fs::write(content.join("manifest.raucm"), manifest)?;
    let mut rauc = Command::new("rauc");
    // The image is compressed already. With the keyring, RAUC checks that the key fits the certificate.
    rauc.args(["bundle", "--mksquashfs-args=-noD -noF"]);
    for (flag, file) in [("--key", &key), ("--cert", &certificate), ("--keyring", &certificate)] {
        rauc.arg(flag).arg(std::path::absolute(file)?);
    }
    tool(rauc.arg(&content).arg(&bundle))?;

    let Release { version, board, kubernetes } = release;
    let out = args.out.clone().unwrap_or_else(|| format!("hibernal-{board}-{version}.{EXTENSION}").into());
    hibernal_base::file::persist(&bundle, &out)?;
    let size = HumanBytes(out.metadata()?.len());
    terminal::note(&format!("Signed version {version} for {board}, with Kubernetes {kubernetes} ({size}):"));
    terminal::print(&out.display().to_string())
}

/// Copies the part of a slot that its file system uses.
fn copy_squashfs(mut slot: impl Read + Seek, to: &Path) -> Result<()> {
    let mut superblock = [0; 48];
    slot.read_exact(&mut superblock)?;
    ensure!(superblock.starts_with(b"hsqs"), "its first root slot holds no file system");
    let used = u64::from_le_bytes(superblock[40..].try_into()?);
    slot.rewind()?;
    let padded = used.checked_next_multiple_of(4096).unwrap_or(used);
    let copied = io::copy(&mut slot.take(padded), &mut io::BufWriter::with_capacity(1 << 20, File::create(to)?))?;
    ensure!(copied >= used && to.metadata()?.len() == copied, "its root file system is cut short, or the disk is full");
    Ok(())
}

fn release_of(root: &Path) -> Result<Release> {
    let text = tool(Command::new("unsquashfs").arg("-cat").arg(root).arg(RELEASE_FILE))?;
    let release: Release = serde_json::from_slice(&text).with_context(|| format!("its /{RELEASE_FILE} is damaged"))?;
    check_board(&release.board).map_err(anyhow::Error::msg)?;
    Ok(release)
}

fn tool(command: &mut Command) -> Result<Vec<u8>> {
    let program = command.get_program().to_string_lossy().into_owned();
    let output = command.output().with_context(|| format!("cannot run {program}; install rauc and squashfs-tools"))?;
    if !output.status.success() {
        bail!("{program} failed: {}", String::from_utf8_lossy(&output.stderr).trim());
    }
    Ok(output.stdout)
}
