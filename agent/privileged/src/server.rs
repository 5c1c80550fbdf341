//! The root side.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};

use crate::Request;
use crate::protocol::{LONGEST_LINE, Line};

/// A step's way to the daemon.
pub struct Reply<'a> {
    output: &'a mut dyn Write,
    /// What follows `Done`, and its length.
    body: Option<(Box<dyn Read>, u64)>,
}

impl Reply<'_> {
    /// Says how far the step has come.
    pub fn progress(&mut self, percent: u8, doing: &str) {
        // Whether anybody still listens makes no difference to the step.
        let _ = self.send(&Line::Progress { percent, doing: doing.into() });
    }

    /// Sends this file, which must be open at its start, if the step succeeds. It may be deleted meanwhile.
    pub fn file(&mut self, file: File) -> io::Result<()> {
        let length = file.metadata()?.len();
        self.body = Some((Box::new(file), length));
        Ok(())
    }

    /// Sends these bytes if the step succeeds.
    pub fn bytes(&mut self, bytes: Vec<u8>) {
        let length = bytes.len() as u64;
        self.body = Some((Box::new(io::Cursor::new(bytes)), length));
    }

    fn send(&mut self, line: &Line) -> io::Result<()> {
        self.output.write_all(&[serde_json::to_vec(line)?, vec![b'\n']].concat())?;
        self.output.flush()
    }
}

/// Reads one request, runs `step` on it and answers. Fails only if the answer cannot be sent.
pub fn serve(
    input: impl Read,
    mut output: impl Write,
    step: impl FnOnce(Request, &mut Reply) -> Result<(), String>,
) -> io::Result<()> {
    let mut reply = Reply { output: &mut output, body: None };
    let mut line = Vec::new();
    BufReader::new(input.take(LONGEST_LINE)).read_until(b'\n', &mut line)?;
    let request = serde_json::from_slice(&line).map_err(|error| format!("this is not a request: {error}"));
    match (request.and_then(|request| step(request, &mut reply)), reply.body.take()) {
        // Escaped, a character takes at most six bytes.
        (Err(message), _) => reply.send(&Line::Failed { message: message.chars().take(4096).collect() }),
        (Ok(()), None) => reply.send(&Line::Done { bytes: 0 }),
        (Ok(()), Some((mut body, bytes))) => {
            reply.send(&Line::Done { bytes })?;
            io::copy(&mut body, reply.output)?;
            reply.output.flush()
        }
    }
}
