//! Fakes the gateway's wall clock with libfaketime. The monotonic clock is not affected.

use std::fs;
use std::process::Command;

use super::{Gateway, wait_for};

/// The value for `LD_PRELOAD`.
pub(crate) fn find_faketime_library() -> String {
    let arguments = ["-m", "-f", "+0", "printenv", "LD_PRELOAD"];
    // It fails if a killed process with the same id has left its semaphore in `/dev/shm`.
    let output = wait_for("the path of libfaketime", || {
        let output = Command::new("faketime").args(arguments).output().unwrap();
        output.status.success().then_some(output)
    });
    str::from_utf8(&output.stdout).unwrap().trim().to_owned()
}

impl Gateway {
    /// Shifts the gateway's wall clock by `offset`, such as `-15y`, from its next start.
    pub(crate) fn enable_fake_clock(&mut self, offset: &str) {
        let clock_path = self.directory().join("clock");
        self.env = vec![
            ("LD_PRELOAD".into(), find_faketime_library().into()),
            ("FAKETIME_TIMESTAMP_FILE".into(), clock_path.into()),
            ("FAKETIME_NO_CACHE".into(), "1".into()),
            ("FAKETIME_DONT_FAKE_MONOTONIC".into(), "1".into()),
        ];
        self.set_clock(offset);
    }

    /// Changes the `offset` of the fake clock, also while the gateway runs.
    pub(crate) fn set_clock(&self, offset: &str) {
        let temporary_path = self.directory().join("clock.new");
        fs::write(&temporary_path, offset).unwrap();
        fs::rename(temporary_path, self.directory().join("clock")).unwrap();
    }
}
