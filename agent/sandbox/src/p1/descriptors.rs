//! A module's table of open descriptors.

use hibernal_net::{Listener, Stream};

use super::abi::{Errno, Outcome};
use crate::files::Node;
use crate::limits::MAX_HANDLES;

pub(super) const ALL_RIGHTS: u64 = (1 << 30) - 1;
/// `fd_read` and `fd_readdir`.
pub(super) const RIGHTS_TO_READ: u64 = 1 << 1 | 1 << 14;
pub(super) const RIGHT_TO_WRITE: u64 = 1 << 6;

pub(super) enum Object {
    /// Standard input, which is empty.
    Input,
    /// Standard output or standard error.
    Output,
    /// The one preopened folder.
    Root(Node),
    Node {
        node: Node,
        position: u64,
        append: bool,
        /// It was opened for writing alone.
        write_only: bool,
    },
    Stream(Stream),
    Listener(Listener),
}

impl Object {
    /// WASI's `filetype`.
    pub(super) fn filetype(&self) -> u64 {
        match self {
            Self::Input | Self::Output => 0,
            Self::Root(node) | Self::Node { node, .. } => filetype(node.is_folder()),
            Self::Stream(_) | Self::Listener(_) => 6,
        }
    }

    /// WASI's `rights`, from which a C library tells a file's mode.
    pub(super) fn rights(&self) -> u64 {
        match self {
            Self::Node { write_only: true, .. } => ALL_RIGHTS & !RIGHTS_TO_READ,
            Self::Node { node, .. } if !node.writable && !node.is_folder() => ALL_RIGHTS & !RIGHT_TO_WRITE,
            _ => ALL_RIGHTS,
        }
    }
}

pub(super) fn filetype(is_folder: bool) -> u64 {
    if is_folder { 3 } else { 4 }
}

pub(super) struct Descriptor {
    pub(super) object: Object,
    pub(super) nonblocking: bool,
}

pub(super) struct Descriptors(Vec<Option<Descriptor>>);

impl Descriptors {
    pub(super) fn new(root: Node) -> Self {
        let objects = [Object::Input, Object::Output, Object::Output, Object::Root(root)];
        Self(objects.map(|object| Some(Descriptor { object, nonblocking: false })).into())
    }

    /// Opens the lowest free descriptor.
    pub(super) fn open(&mut self, object: Object, nonblocking: bool) -> Outcome<usize> {
        let fd = self.0.iter().position(Option::is_none).unwrap_or(self.0.len());
        if fd == MAX_HANDLES {
            return Err(Errno::TooManyFiles);
        }
        if fd == self.0.len() {
            self.0.push(None);
        }
        self.0[fd] = Some(Descriptor { object, nonblocking });
        Ok(fd)
    }

    pub(super) fn get(&self, fd: u32) -> Outcome<&Descriptor> {
        self.0.get(fd as usize).and_then(Option::as_ref).ok_or(Errno::BadDescriptor)
    }

    pub(super) fn get_mut(&mut self, fd: u32) -> Outcome<&mut Descriptor> {
        self.0.get_mut(fd as usize).and_then(Option::as_mut).ok_or(Errno::BadDescriptor)
    }

    pub(super) fn close(&mut self, fd: u32) -> Outcome<Descriptor> {
        self.0.get_mut(fd as usize).and_then(Option::take).ok_or(Errno::BadDescriptor)
    }

    /// The file or folder behind `fd`; `otherwise` if it is something else.
    pub(super) fn node(&self, fd: u32, otherwise: Errno) -> Outcome<&Node> {
        match &self.get(fd)?.object {
            Object::Root(node) | Object::Node { node, .. } => Ok(node),
            _ => Err(otherwise),
        }
    }
}
