//! Child processes and the ports that they listen on.

use std::fs::{self, File};
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};

use rustix::process::{Pid, Signal, kill_process};

use super::{wait_for, wait_until};

/// Reserves a port until the test process exits, even while its server is down. The port is below
/// the kernel's ephemeral range, and a file lock excludes other test processes.
pub(crate) fn reserve_port() -> u16 {
    let lock_directory = std::env::temp_dir().join(format!(
        "tagferry-ports-{}",
        rustix::process::getuid().as_raw()
    ));
    fs::create_dir_all(&lock_directory).unwrap();
    wait_for("a free port", || {
        let port = fastrand::Rng::new().u16(20_000..30_000);
        let lock = File::create(lock_directory.join(port.to_string())).ok()?;
        lock.try_lock().ok()?;
        // The probe must not listen: a child that another test is forking holds a copy of the
        // socket until its `exec`, and would occupy the port and accept connections meanwhile.
        let probe = tokio::net::TcpSocket::new_v4().ok()?;
        probe.set_reuseaddr(true).ok()?;
        probe.bind(([127, 0, 0, 1], port).into()).ok()?;
        std::mem::forget(lock);
        Some(port)
    })
}

/// Builds a command with `/usr/sbin` in `PATH`. Debian installs servers there, outside a non-root
/// user's `PATH`.
pub(crate) fn build_server_command(program: &str) -> Command {
    let mut command = Command::new(program);
    command.env(
        "PATH",
        format!("{}:/usr/sbin", std::env::var("PATH").unwrap()),
    );
    command
}

/// A child process that is killed on drop. The end of its log is printed if the test panics.
pub(crate) struct Process {
    child: Child,
    log_path: PathBuf,
}

impl Process {
    /// Spawns `command`, and appends its stdout and stderr to the file `log`.
    pub(crate) fn spawn(command: &mut Command, log: &Path) -> Self {
        let output = File::options().create(true).append(true).open(log).unwrap();
        let child = command
            .stdin(Stdio::null())
            .stdout(output.try_clone().unwrap())
            .stderr(output)
            .spawn()
            .unwrap_or_else(|error| panic!("cannot start {command:?}: {error}; use tests/run"));
        Self {
            child,
            log_path: log.to_owned(),
        }
    }

    pub(crate) fn wait_for_port(&mut self, port: u16) {
        wait_until("the server to listen", || {
            assert!(self.is_running(), "the server exited");
            TcpStream::connect(("127.0.0.1", port)).is_ok()
        });
    }

    pub(crate) fn pid(&self) -> u32 {
        self.child.id()
    }

    pub(crate) fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    pub(crate) fn send_signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    pub(crate) fn wait(&mut self) -> ExitStatus {
        wait_for("the process to exit", || self.child.try_wait().unwrap())
    }

    /// Sends SIGTERM and waits for the process to exit.
    pub(crate) fn terminate(mut self) -> ExitStatus {
        self.send_signal(Signal::TERM);
        self.wait()
    }

    pub(crate) fn read_log(&self) -> String {
        String::from_utf8_lossy_owned(fs::read(&self.log_path).unwrap_or_default())
    }

    /// Reads a numeric `field` of `/proc/PID/status`, such as `VmHWM` (peak RSS in KiB) or
    /// `Threads`.
    pub(crate) fn read_status_field(&self, field: &str) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid())).unwrap();
        let value = status.split(&format!("{field}:")).nth(1).unwrap();
        value.split_whitespace().next().unwrap().parse().unwrap()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if std::thread::panicking() {
            let log = self.read_log();
            let lines: Vec<_> = log.lines().collect();
            let tail = lines[lines.len().saturating_sub(30)..].join("\n");
            eprintln!("--- {}\n{tail}", self.log_path.display());
        }
    }
}
