//! The access log's file. Requests only append to a buffer, so a slow or full disk costs lines and never a request.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::time::Duration;
use std::{mem, thread};

use parking_lot::{Condvar, Mutex};

/// The path that stands for standard output.
const STANDARD_OUTPUT: &str = "-";
/// The least time between two writes. Under load, one write then carries many lines.
const PAUSE: Duration = Duration::from_millis(20);
/// The most bytes that wait for a stalled file. Further lines are dropped.
const MAX_WAITING_BYTES: usize = 16 << 20;
/// How long a stalled file may hold up the exit.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

static LOG: OnceLock<AccessLog> = OnceLock::new();

/// The one access log of this process.
pub struct AccessLog {
    path: PathBuf,
    waiting: Mutex<Waiting>,
    has_work: Condvar,
    /// To be locked before `waiting`.
    output: Mutex<Output>,
}

#[derive(Default)]
struct Waiting {
    lines: Vec<u8>,
    dropped_lines: u64,
    wants_reopening: bool,
}

struct Output {
    file: File,
    /// The buffer that takes the place of `Waiting::lines` at the next write.
    spare: Vec<u8>,
    /// The end of a line that a failed write left unfinished. It goes first, so that every line is whole.
    unfinished: Vec<u8>,
    /// The lines lost since the last write that succeeded.
    lost_lines: u64,
}

fn open(path: &Path) -> io::Result<File> {
    if path == Path::new(STANDARD_OUTPUT) {
        return io::stdout().as_fd().try_clone_to_owned().map(File::from);
    }
    File::options().append(true).create(true).open(path)
}

impl AccessLog {
    /// Has every request from now on appended to the file at `path`, or written to standard output if that is `-`.
    /// Only the first call counts.
    pub fn start(path: &Path) -> io::Result<&'static Self> {
        let output = Mutex::new(Output { file: open(path)?, spare: Vec::new(), unfinished: Vec::new(), lost_lines: 0 });
        let log =
            LOG.get_or_init(|| Self { path: path.into(), waiting: Mutex::default(), has_work: Condvar::new(), output });
        thread::Builder::new().name("kvloom-access".into()).spawn(|| log.run())?;
        Ok(log)
    }

    pub fn get() -> Option<&'static Self> {
        LOG.get()
    }

    /// Has the path opened again, for when the file has been renamed by a log rotation.
    pub fn reopen(&self) {
        self.waiting.lock().wants_reopening = true;
        self.has_work.notify_one();
    }

    /// Writes the lines that wait. It blocks, but not for long.
    pub fn flush(&'static self) {
        let (done, is_done) = std::sync::mpsc::channel();
        thread::spawn(move || {
            self.write_waiting();
            _ = done.send(());
        });
        _ = is_done.recv_timeout(FLUSH_TIMEOUT);
    }

    /// `write` adds one line, without its line break.
    pub(super) fn append(&self, write: impl FnOnce(&mut Vec<u8>)) {
        let mut waiting = self.waiting.lock();
        if waiting.lines.len() >= MAX_WAITING_BYTES {
            waiting.dropped_lines += 1;
            return;
        }
        write(&mut waiting.lines);
        waiting.lines.push(b'\n');
        self.has_work.notify_one();
    }

    fn run(&self) {
        loop {
            let is_idle = |waiting: &mut Waiting| waiting.lines.is_empty() && !waiting.wants_reopening;
            self.has_work.wait_while(&mut self.waiting.lock(), is_idle);
            self.write_waiting();
            thread::sleep(PAUSE);
        }
    }

    fn write_waiting(&self) {
        let (mut output, path) = (self.output.lock(), self.path.display());
        let fresh = Waiting { lines: mem::take(&mut output.spare), ..Waiting::default() };
        let Waiting { mut lines, dropped_lines, wants_reopening } = mem::replace(&mut *self.waiting.lock(), fresh);
        if wants_reopening {
            // The unfinished line belongs to the old file.
            _ = output.finish_line();
            match open(&self.path) {
                Ok(file) => (output.file, output.unfinished) = (file, Vec::new()),
                Err(error) => tracing::warn!("cannot reopen the access log {path}, and keeping the old file: {error}"),
            }
        }
        if dropped_lines > 0 {
            tracing::warn!("the access log {path} is too slow, and has lost {dropped_lines} lines");
        }
        let lost_before = output.lost_lines;
        match output.write_lines(&lines) {
            Err(error) if lost_before == 0 && output.lost_lines > 0 => {
                tracing::warn!("cannot write the access log {path}, and dropping its lines until it can: {error}");
            }
            Ok(()) if lost_before > 0 && !lines.is_empty() => {
                tracing::warn!("the access log {path} is written again, after losing {lost_before} lines");
                output.lost_lines = 0;
            }
            Ok(()) | Err(_) => {}
        }
        lines.clear();
        output.spare = lines;
    }
}

impl Output {
    fn write_lines(&mut self, lines: &[u8]) -> io::Result<()> {
        let mut rest = lines;
        let written = self.finish_line().and_then(|()| write_from(&self.file, &mut rest));
        if lines[..lines.len() - rest.len()].last().is_some_and(|&byte| byte != b'\n') {
            let line_end = memchr::memchr(b'\n', rest).map_or(rest.len(), |end| end + 1);
            self.unfinished = rest[..line_end].to_vec();
            rest = &rest[line_end..];
        }
        self.lost_lines += memchr::memchr_iter(b'\n', rest).count() as u64;
        written
    }

    fn finish_line(&mut self) -> io::Result<()> {
        let mut rest = &self.unfinished[..];
        let written = write_from(&self.file, &mut rest);
        self.unfinished = rest.to_vec();
        written
    }
}

/// As `write_all`, but after a failure `bytes` is what has not been written.
fn write_from(mut file: &File, bytes: &mut &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        match file.write(bytes) {
            Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
            Ok(count) => *bytes = &bytes[count..],
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}
