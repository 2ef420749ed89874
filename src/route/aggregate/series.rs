//! The running results of one point in an open window.

use std::io::Write;

use serde::{Deserialize, Serialize};

use super::counter::Counter;
use super::sample::SampleTime;
use super::settings::Function;
use crate::points::{Decimal, JsonReading};

/// As JSON. A longer text is a bad sample for `first` and `last`.
pub(super) const MAX_TEXT_BYTES: usize = 256;
const MAX_REASON_BYTES: usize = 24;
/// The allocator's header and padding.
pub(super) const ALLOCATION_OVERHEAD_BYTES: usize = 16;

/// The store writes this to disk.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(super) struct Series {
    /// The total length of the windows that have closed since its last sample, good or bad.
    pub idle_ms: u32,
    /// Its last good sample was text.
    pub is_text: bool,
    has_sample: bool,
    good_count: u64,
    numbers: Option<Numbers>,
    first_and_last: Option<Box<[Scalar; 2]>>,
    counter: Option<Box<Counter>>,
    /// Of the last bad sample, while the window has no good one.
    reason: Option<Box<str>>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
struct Numbers {
    count: u64,
    min: Decimal,
    max: Decimal,
    sum: Decimal,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
enum Scalar {
    Number(Decimal),
    Bool(bool),
    /// As JSON.
    Text(Box<str>),
    OversizeText,
}

impl Series {
    /// An upper bound of the heap memory of a series with `functions`.
    pub(super) fn get_heap_bytes(functions: &[Function], is_text: bool) -> usize {
        let text_bytes = usize::from(is_text) * 2 * (MAX_TEXT_BYTES + ALLOCATION_OVERHEAD_BYTES);
        usize::from(has_first_or_last(functions))
            * (size_of::<[Scalar; 2]>() + ALLOCATION_OVERHEAD_BYTES + text_bytes)
            + usize::from(functions.contains(&Function::Delta))
                * (size_of::<Counter>() + ALLOCATION_OVERHEAD_BYTES)
    }

    pub(super) fn has_counter(&self) -> bool {
        self.counter.is_some()
    }

    pub(super) fn add_reading(
        &mut self,
        reading: JsonReading<'_>,
        functions: &[Function],
        time: SampleTime,
    ) {
        (self.has_sample, self.idle_ms) = (true, 0);
        match reading {
            JsonReading::Number(number) => self.add_number(number, functions, time),
            JsonReading::Bool(flag) => {
                self.add_number(Decimal::from_integer(flag.into()), functions, time);
            }
            JsonReading::Text(_) => {}
            JsonReading::Bad(reason) => {
                if self.good_count == 0 && self.reason.as_deref() != Some(reason) {
                    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || byte == b'_';
                    let is_valid = reason.len() <= MAX_REASON_BYTES && reason.bytes().all(is_plain);
                    self.reason = Some(if is_valid { reason } else { "invalid" }.into());
                }
                return;
            }
        }
        self.good_count += 1;
        self.reason = None;
        self.is_text = matches!(reading, JsonReading::Text(_));
        if has_first_or_last(functions) {
            let scalar = match reading {
                JsonReading::Number(number) => Scalar::Number(number),
                JsonReading::Bool(flag) => Scalar::Bool(flag),
                JsonReading::Text(json) if json.len() <= MAX_TEXT_BYTES => {
                    Scalar::Text(json.into())
                }
                JsonReading::Text(_) | JsonReading::Bad(_) => Scalar::OversizeText,
            };
            match &mut self.first_and_last {
                Some(scalars) => scalars[1] = scalar,
                None => self.first_and_last = Some(Box::new([scalar.clone(), scalar])),
            }
        }
    }

    fn add_number(&mut self, number: Decimal, functions: &[Function], time: SampleTime) {
        let numbers = self.numbers.get_or_insert(Numbers {
            count: 0,
            min: number,
            max: number,
            sum: Decimal::ZERO,
        });
        numbers.count += 1;
        numbers.sum = numbers.sum.add_decimal(number);
        if number.is_greater_than(numbers.max) {
            numbers.max = number;
        } else if numbers.min.is_greater_than(number) {
            numbers.min = number;
        }
        match (&mut self.counter, functions.contains(&Function::Delta)) {
            (Some(counter), true) => counter.add_reading(number, time),
            (counter, has_delta) => {
                *counter = has_delta.then(|| Box::new(Counter::new(number, time.wall_ms)));
            }
        }
    }

    pub(super) fn has_good_sample(&self) -> bool {
        self.good_count > 0
    }

    pub(super) fn has_sample(&self) -> bool {
        self.has_sample
    }

    pub(super) fn has_numbers(&self) -> bool {
        self.numbers.is_some()
    }

    /// Writes the result of `function` as JSON, or returns the reason why it is bad.
    pub(super) fn write_result(&self, function: Function, out: &mut Vec<u8>) -> Result<(), &str> {
        if self.good_count == 0 {
            return Err(self.reason.as_deref().unwrap_or("no_samples"));
        }
        let numbers = self.numbers.as_ref().ok_or("not_a_number");
        match function {
            Function::Count => write_number(Decimal::from_integer(self.good_count.into()), out),
            Function::Min => write_number(numbers?.min, out),
            Function::Max => write_number(numbers?.max, out),
            Function::Sum => write_number(numbers?.sum, out),
            Function::Avg => write_float(numbers?.sum.divide_by_count(numbers?.count), out),
            Function::Delta => {
                let counter = numbers.and(self.counter.as_ref().ok_or("no_samples"))?;
                write_number(counter.delta, out)
            }
            Function::First | Function::Last => {
                let scalars = self.first_and_last.as_ref().ok_or("no_samples")?;
                match &scalars[usize::from(function == Function::Last)] {
                    Scalar::Number(number) => return write_number(*number, out),
                    Scalar::Bool(flag) => drop(write!(out, "{flag}")),
                    Scalar::Text(json) => out.extend_from_slice(json.as_bytes()),
                    Scalar::OversizeText => return Err("too_long"),
                }
                Ok(())
            }
        }
    }

    /// Clears the results of a window of `window_ms`.
    pub(super) fn reset(&mut self, window_ms: u32) {
        if let Some(counter) = &mut self.counter {
            counter.delta = counter.delta.subtract(counter.delta);
        }
        *self = Self {
            idle_ms: match self.has_sample {
                true => 0,
                false => self.idle_ms.saturating_add(window_ms),
            },
            is_text: self.is_text,
            counter: self.counter.take(),
            ..Self::default()
        };
    }
}

fn has_first_or_last(functions: &[Function]) -> bool {
    functions
        .iter()
        .any(|function| matches!(function, Function::First | Function::Last))
}

fn write_number(number: Decimal, out: &mut Vec<u8>) -> Result<(), &'static str> {
    if !number.is_exact() {
        return write_float(number.to_f64(), out);
    }
    number.write_json(out);
    Ok(())
}

fn write_float(float: f64, out: &mut Vec<u8>) -> Result<(), &'static str> {
    float.is_finite().ok_or("not_finite")?;
    out.extend_from_slice(ryu::Buffer::new().format_finite(float).as_bytes());
    Ok(())
}
