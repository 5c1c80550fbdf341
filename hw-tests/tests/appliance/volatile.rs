//! A disk with a write cache that a power cut empties at random, served to QEMU over NBD.
//!
//! Killing QEMU loses the guest's page cache, but every write that the guest had issued stays in the host's. A real
//! disk promises only what was flushed. So at a cut, each write since the last flush is kept, lost or torn.

use std::fs::File;
use std::io::{self, Read, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use parking_lot::Mutex;

const SECTOR: usize = 512;

/// A kind of write, by which a test picks the moment of a cut.
#[derive(Clone, Debug)]
pub enum Sign {
    /// It starts within these bytes of the disk.
    Within(Range<u64>),
    /// It has this text.
    Writes(String),
    /// It replaces this text with zeroes.
    Erases(String),
    /// It is long and looks random, as sealed memory does.
    Noise,
}

/// A disk file, and the thread that serves it.
pub struct Disk(Arc<Mutex<State>>);

struct State {
    file: File,
    unflushed: Vec<Change>,
    power: Power,
    /// Counts the cuts, so that what a killed QEMU left in its socket is never written.
    epoch: u32,
}

struct Change {
    offset: u64,
    old: Vec<u8>,
    new: Vec<u8>,
}

enum Power {
    On,
    /// It fails `later` writes after the first that shows one of the signs.
    Armed {
        signs: Vec<Sign>,
        later: u32,
    },
    Failing {
        sign: Sign,
        later: u32,
    },
    Off(Option<Sign>),
}

impl Disk {
    /// Serves `file` at `socket`, to one QEMU after another.
    pub fn serve(file: &Path, socket: &Path) -> Result<Self> {
        let file = File::options().read(true).write(true).open(file)?;
        let state = Arc::new(Mutex::new(State { file, unflushed: Vec::new(), power: Power::On, epoch: 0 }));
        let (listener, shared) = (UnixListener::bind(socket)?, state.clone());
        // A conversation ends with an error whenever its QEMU is killed.
        std::thread::spawn(move || listener.incoming().flatten().for_each(|stream| drop(converse(stream, &shared))));
        Ok(Self(state))
    }

    /// Makes the power fail in the middle of a write: `later` writes after the next that shows one of the `signs`.
    pub fn arm(&self, signs: Vec<Sign>, later: u32) {
        self.0.lock().power = Power::Armed { signs, later };
    }

    /// Makes the power fail now.
    pub fn fail(&self) {
        self.0.lock().power = Power::Off(None);
    }

    /// Whether the power has failed. The disk then answers nothing.
    pub fn has_failed(&self) -> bool {
        matches!(self.0.lock().power, Power::Off(_))
    }

    /// Decides what became of the writes in the cache, says so, and turns the power on. QEMU must be gone.
    pub fn revive(&self, random: &mut fastrand::Rng) -> Result<String> {
        let mut state = self.0.lock();
        let (changes, mut fates) = (std::mem::take(&mut state.unflushed), [0; 3]);
        for change in changes.iter().rev() {
            state.file.write_all_at(&change.old, change.offset)?;
        }
        for Change { offset, new, .. } in &changes {
            let (fate, sectors) = (random.usize(..3), new.len().div_ceil(SECTOR));
            let length = [sectors, 0, random.usize(..sectors)][fate] * SECTOR;
            state.file.write_all_at(&new[..length.min(new.len())], *offset)?;
            fates[fate] += 1;
        }
        state.epoch += 1;
        let sign = match std::mem::replace(&mut state.power, Power::On) {
            Power::Off(Some(sign)) => format!("after {sign:?}; "),
            _ => String::new(),
        };
        let [kept, lost, torn] = fates;
        Ok(format!("{sign}of the unflushed writes {kept} were kept, {lost} lost and {torn} torn"))
    }
}

impl Sign {
    fn shows(&self, Change { offset, old, new }: &Change) -> bool {
        let has = |bytes: &[u8], text: &str| bytes.windows(text.len()).any(|window| window == text.as_bytes());
        match self {
            Self::Within(range) => range.contains(offset),
            Self::Writes(text) => has(new, text),
            Self::Erases(text) => new.starts_with(&[0; SECTOR]) && has(old, text),
            Self::Noise => {
                let mut counts = [0; 256];
                new.iter().take(1 << 16).for_each(|byte| counts[usize::from(*byte)] += 1);
                new.len() >= 1 << 16 && counts.iter().all(|count| *count > 128)
            }
        }
    }
}

impl State {
    fn write(&mut self, offset: u64, new: Vec<u8>) -> io::Result<()> {
        let mut old = vec![0; new.len()];
        self.file.read_exact_at(&mut old, offset)?;
        // This also keeps the file sparse.
        if old == new {
            return Ok(());
        }
        self.file.write_all_at(&new, offset)?;
        let change = Change { offset, old, new };
        if let Power::Armed { signs, later } = &self.power
            && let Some(sign) = signs.iter().find(|sign| sign.shows(&change))
        {
            self.power = Power::Failing { sign: sign.clone(), later: *later };
        }
        match &mut self.power {
            Power::Failing { sign, later: 0 } => self.power = Power::Off(Some(sign.clone())),
            Power::Failing { later, .. } => *later -= 1,
            _ => {}
        }
        self.unflushed.push(change);
        Ok(())
    }
}

fn receive<const N: usize>(stream: &mut UnixStream) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    stream.read_exact(&mut bytes).map(|()| bytes)
}

/// The protocol's "fixed newstyle" handshake, refusing every option but the one that ends it.
fn greet(stream: &mut UnixStream, size: u64) -> io::Result<()> {
    const EXPORT_NAME: u32 = 1;
    const OPTION_REPLY: u64 = 0x3_e889_0455_65a9;
    const UNSUPPORTED: u32 = 1 << 31 | 1;
    const CAN_FLUSH: u16 = 0b101;
    stream.write_all(b"NBDMAGICIHAVEOPT\0\x03")?;
    receive::<4>(stream)?;
    loop {
        let (_magic, option, length) = (receive::<8>(stream)?, receive(stream)?, receive(stream)?);
        stream.read_exact(&mut vec![0; u32::from_be_bytes(length) as usize])?;
        if u32::from_be_bytes(option) == EXPORT_NAME {
            return stream.write_all(&[&size.to_be_bytes()[..], &CAN_FLUSH.to_be_bytes()].concat());
        }
        stream.write_all(&[&OPTION_REPLY.to_be_bytes()[..], &option, &UNSUPPORTED.to_be_bytes(), &[0; 4]].concat())?;
    }
}

fn converse(mut stream: UnixStream, state: &Mutex<State>) -> io::Result<()> {
    const READ: u16 = 0;
    const WRITE: u16 = 1;
    const FLUSH: u16 = 3;
    const SUCCESS: [u8; 8] = [0x67, 0x44, 0x66, 0x98, 0, 0, 0, 0];
    let (stream, epoch) = (&mut stream, state.lock().epoch);
    let size = state.lock().file.metadata()?.len();
    greet(stream, size)?;
    loop {
        let (_magic_and_flags, command) = (receive::<6>(stream)?, u16::from_be_bytes(receive(stream)?));
        let (handle, offset) = (receive::<8>(stream)?, u64::from_be_bytes(receive(stream)?));
        let mut data = vec![0; u32::from_be_bytes(receive(stream)?) as usize];
        if command == WRITE {
            stream.read_exact(&mut data)?;
        }
        let mut state = state.lock();
        let is_off = |state: &State| state.epoch != epoch || matches!(state.power, Power::Off(_));
        match command {
            _ if is_off(&state) => {}
            READ => state.file.read_exact_at(&mut data, offset)?,
            WRITE => state.write(offset, std::mem::take(&mut data))?,
            FLUSH => state.unflushed.clear(),
            _ => return Ok(()),
        }
        if !is_off(&state) {
            drop(state);
            stream.write_all(&[&SUCCESS[..], &handle, &data].concat())?;
        }
    }
}

pub fn writes(text: &str) -> Sign {
    Sign::Writes(text.into())
}
