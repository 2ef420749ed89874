//! Throughput and resource usage of `modbus import`, from process start to exit.

use std::fs;
use std::process::Command;
use std::time::Instant;

use crate::report::Report;
use crate::support::build_tagferry_command;

pub(crate) fn measure_register_map_imports(report: &mut Report) {
    measure_import(report, "Import of 100 rows", 100);
    measure_import(report, "Import of 10,000 rows", 10_000);
}

fn measure_import(report: &mut Report, workload: &str, row_count: usize) {
    let directory = tempfile::tempdir().unwrap();
    let format_row = |index: usize| {
        let columns = ["float32,1,V", "int16,0.1,A", "uint32,0.01,kWh"][index % 3];
        format!("Feeder {index} reading,{},{columns}\n", index * 2)
    };
    let csv_text = "Name,Address,Type,Scale,Units\n".to_owned()
        + &(0..row_count).map(format_row).collect::<String>();
    fs::write(directory.path().join("map.csv"), csv_text).unwrap();

    // Run under `time`, because a child inherits its parent's peak RSS, which is large here.
    let (binary, mut command) = (build_tagferry_command(), Command::new("time"));
    command
        .current_dir(&directory)
        .args(["-f", "%M", "-o", "peak"])
        .arg(binary.get_program())
        .args(binary.get_args())
        .args(["modbus", "import", "map.csv", "--addressing", "zero-based"]);
    let (start, cpu_before) = (Instant::now(), read_children_cpu_micros());
    let output = command.output().unwrap();
    let (seconds, cpu_micros) = (
        start.elapsed().as_secs_f64(),
        read_children_cpu_micros() - cpu_before,
    );

    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    let profile: toml::Table = toml::from_slice(&output.stdout).unwrap();
    assert_eq!(profile["points"].as_array().unwrap().len(), row_count);
    let peak_kib: f64 = fs::read_to_string(directory.path().join("peak"))
        .unwrap()
        .trim()
        .parse()
        .unwrap();
    report.record_metric(workload, "rows/s", row_count as f64 / seconds);
    report.record_metric(workload, "CPU µs per row", cpu_micros / row_count as f64);
    report.record_metric(workload, "peak RSS, MiB", peak_kib / 1024.0);
}

/// Uses `getrusage`, because `time` rounds to 10 ms, which exceeds a small import's CPU time.
fn read_children_cpu_micros() -> f64 {
    // SAFETY: all zeros are a valid `rusage`, and the call writes only to it.
    let usage = unsafe {
        let mut usage = std::mem::zeroed();
        assert_eq!(libc::getrusage(libc::RUSAGE_CHILDREN, &raw mut usage), 0);
        usage
    };
    let to_micros = |time: libc::timeval| time.tv_sec as f64 * 1e6 + time.tv_usec as f64;
    to_micros(usage.ru_utime) + to_micros(usage.ru_stime)
}
