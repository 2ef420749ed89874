//! Collects metrics over rounds, and prints their medians with their targets.

use std::fmt;

use indexmap::IndexMap;

#[derive(Clone, Copy)]
pub(crate) enum Target {
    AtLeast(f64),
    AtMost(f64),
}

#[derive(Default)]
pub(crate) struct Report {
    metrics: IndexMap<(String, String), (Vec<f64>, Option<Target>)>,
}

impl Report {
    pub(crate) fn record_metric(&mut self, workload: &str, metric: &str, value: f64) {
        self.add_sample(workload, metric, value, None);
    }

    pub(crate) fn record_with_target(
        &mut self,
        workload: &str,
        metric: &str,
        value: f64,
        target: Target,
    ) {
        self.add_sample(workload, metric, value, Some(target));
    }

    fn add_sample(&mut self, workload: &str, metric: &str, value: f64, target: Option<Target>) {
        eprintln!("  {workload}: {metric}: {}", round_significant(value));
        let entry = self.metrics.entry((workload.into(), metric.into()));
        entry.or_insert((Vec::new(), target)).0.push(value);
    }
}

/// Returns the value below which `fraction` of `values` lie.
pub(crate) fn percentile(values: &[f64], fraction: f64) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[((sorted.len() as f64 * fraction) as usize).min(sorted.len() - 1)]
}

/// Rounds to three significant digits, which exceeds the run-to-run precision.
fn round_significant(value: f64) -> f64 {
    format!("{value:.2e}").parse().unwrap()
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "| Workload | Metric | Median | Target |\n|---|---|--:|---|"
        )?;
        let mut previous_workload = "";
        for ((workload, metric), (values, target)) in &self.metrics {
            let median = percentile(values, 0.5);
            let format_result = |is_met: bool| if is_met { "met" } else { "**missed**" };
            let target = match *target {
                Some(Target::AtLeast(bound)) => {
                    format!("at least {bound}: {}", format_result(median >= bound))
                }
                Some(Target::AtMost(bound)) => {
                    format!("at most {bound}: {}", format_result(median <= bound))
                }
                None => String::new(),
            };
            let heading = if workload == previous_workload {
                ""
            } else {
                workload
            };
            writeln!(
                f,
                "| {heading} | {metric} | {} | {target} |",
                round_significant(median)
            )?;
            previous_workload = workload;
        }
        Ok(())
    }
}
