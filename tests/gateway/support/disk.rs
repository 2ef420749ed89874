//! A loop-mounted ext4 image, for injecting a full disk, write errors and power failures.

use std::fs::{self, File};
use std::io::Write;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use tempfile::TempDir;

use super::build_server_command;

/// The ioctl `EXT4_IOC_SHUTDOWN`, and its flag that flushes neither data nor the journal.
const EXT4_IOC_SHUTDOWN: u32 = 0x8004_587D;
const EXT4_GOING_FLAGS_NOLOGFLUSH: u32 = 2;

pub(crate) struct Disk {
    directory: TempDir,
}

impl Disk {
    /// Returns `None` without root privileges, and the caller skips the test. With `CI=true` it
    /// panics instead.
    pub(crate) fn new(size_mib: u64) -> Option<Self> {
        if rustix::process::geteuid().is_root() {
            return Some(Self::new_in(&std::env::temp_dir(), size_mib));
        }
        let is_ci = std::env::var("CI").is_ok_and(|value| value == "true");
        assert!(
            !is_ci,
            "this test requires root and must not be skipped with CI=true"
        );
        // Writes to stderr directly, because the harness hides the captured output of a passing
        // test.
        let test_name = std::thread::current().name().unwrap_or("a test").to_owned();
        let _ = writeln!(
            std::io::stderr(),
            "SKIPPED {test_name}: mounting needs root"
        );
        None
    }

    /// Creates the image under `parent`. It is sparse, so writes fail once the filesystem of
    /// `parent` is full.
    pub(crate) fn new_in(parent: &Path, size_mib: u64) -> Self {
        let disk = Self {
            directory: tempfile::tempdir_in(parent.canonicalize().unwrap()).unwrap(),
        };
        File::create(disk.image_path())
            .unwrap()
            .set_len(size_mib << 20)
            .unwrap();
        fs::create_dir(disk.path()).unwrap();
        run_command("mkfs.ext4 -q -b 4096 -m 0", &[&disk.image_path()]);
        disk.mount();
        disk
    }

    pub(crate) fn path(&self) -> PathBuf {
        self.directory.path().join("mounted")
    }

    /// Discards all unsynced writes. Every process must close its files before `power_on`.
    pub(crate) fn cut_power(&self) {
        let root = File::open(self.path()).unwrap();
        // Verifies the loop device: on an unmounted directory, the ioctl would shut down the host's
        // filesystem.
        let device = root.metadata().unwrap().dev();
        let (major, minor) = (rustix::fs::major(device), rustix::fs::minor(device));
        let backing_file =
            fs::read_to_string(format!("/sys/dev/block/{major}:{minor}/loop/backing_file"));
        assert_eq!(
            Path::new(backing_file.unwrap().trim_end()),
            self.image_path()
        );
        // SAFETY: the descriptor is open, and the call reads one `u32`.
        let result = unsafe {
            libc::ioctl(
                root.as_raw_fd(),
                EXT4_IOC_SHUTDOWN as _,
                &EXT4_GOING_FLAGS_NOLOGFLUSH,
            )
        };
        assert_eq!(result, 0, "{}", std::io::Error::last_os_error());
    }

    pub(crate) fn power_on(&self) {
        super::wait_until("the unmount to succeed", || self.unmount(&[]));
        // A mount namespace that another process has created meanwhile holds a copy of the mount,
        // so the shut-down filesystem would be mounted again. Removing the directory detaches it.
        fs::remove_dir(self.path()).unwrap();
        fs::create_dir(self.path()).unwrap();
        self.mount();
    }

    pub(crate) fn get_free_bytes(&self) -> u64 {
        let stat = rustix::fs::statvfs(self.path()).unwrap();
        stat.f_bavail * stat.f_frsize
    }

    /// Allocates `bytes` on the disk until the returned file is dropped.
    pub(crate) fn allocate_file(&self, bytes: u64) -> tempfile::NamedTempFile {
        let file = tempfile::NamedTempFile::new_in(self.path()).unwrap();
        rustix::fs::fallocate(&file, rustix::fs::FallocateFlags::empty(), 0, bytes).unwrap();
        file
    }

    /// Allocates all free space until the returned file is dropped.
    pub(crate) fn fill(&self) -> tempfile::NamedTempFile {
        let file = tempfile::NamedTempFile::new_in(self.path()).unwrap();
        for chunk_size in [1 << 20, 4096] {
            while file.as_file().write_all(&vec![1; chunk_size]).is_ok() {}
            let _ = file.as_file().sync_all();
        }
        file
    }

    /// Remounts with `options`. No file may be open for writing.
    pub(crate) fn remount(&self, options: &str) {
        run_command(&format!("mount -o remount,{options}"), &[&self.path()]);
    }

    /// Sets or clears the immutable attribute on every file. Unlike a remount, this also fails
    /// writes to open files. Returns false if a file was created or deleted concurrently.
    pub(crate) fn set_immutable(&self, is_immutable: bool) -> bool {
        let flag = if is_immutable { "+i" } else { "-i" };
        let output = build_server_command("chattr")
            .args(["-R", flag])
            .arg(self.path())
            .output();
        output.unwrap().status.success()
    }

    fn image_path(&self) -> PathBuf {
        self.directory.path().join("image")
    }

    fn mount(&self) {
        run_command("mount -t ext4 -o loop", &[&self.image_path(), &self.path()]);
    }

    fn unmount(&self, options: &[&str]) -> bool {
        let output = build_server_command("umount")
            .args(options)
            .arg(self.path())
            .output();
        output.is_ok_and(|output| output.status.success())
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        self.unmount(&["--lazy"]);
    }
}

#[track_caller]
fn run_command(command_line: &str, paths: &[&Path]) {
    let mut words = command_line.split(' ');
    let mut command = build_server_command(words.next().unwrap());
    let output = command.args(words).args(paths).output().unwrap();
    assert!(output.status.success(), "{command_line}: {output:?}");
}
