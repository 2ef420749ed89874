//! Parses the ISO 8601 times that devices send. `chrono` reads only the RFC 3339 profile.

use chrono::{DateTime, Datelike, NaiveDate, NaiveTime, TimeDelta, Utc, Weekday};

const NANOSECONDS_PER_SECOND: i128 = 1_000_000_000;
/// Further digits of a fraction are below one nanosecond, even in a fraction of an hour.
const MAX_FRACTION_DIGITS: usize = 15;
/// ISO 8601 prefers this character to the hyphen.
const MINUS_SIGN: char = '\u{2212}';

#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum TimeError {
    #[error("the time has no UTC offset; append one, such as `Z` or `+01:00`")]
    MissingOffset,
    #[error("the value is not an ISO 8601 time, such as `2027-01-02T13:00:00+01:00`")]
    InvalidFormat,
}

/// Accepts a calendar, ordinal or week date in basic or extended format, a time of any precision,
/// and an offset. A space may replace `T`, and a suffix such as `[Europe/Paris]` is ignored.
pub(crate) fn parse_iso8601(text: &str) -> Result<DateTime<Utc>, TimeError> {
    let text = text.trim();
    let text = match text.split_once('[') {
        Some((text, suffix)) if suffix.ends_with(']') => text,
        _ => text,
    };
    let (date, rest) = text.split_once(['T', 't', ' ']).unwrap_or((text, "00"));
    let offset_start = rest.find(['Z', 'z', '+', '-', MINUS_SIGN]);
    let (time, offset) = rest.split_at(offset_start.unwrap_or(rest.len()));
    let (date, time) = parse_date(date)
        .zip(parse_time_of_day(time.trim_end()))
        .ok_or(TimeError::InvalidFormat)?;
    if offset.is_empty() {
        return Err(TimeError::MissingOffset);
    }
    let offset = parse_offset(offset).ok_or(TimeError::InvalidFormat)?;
    Ok(date.and_time(NaiveTime::MIN).and_utc() + time - offset)
}

fn parse_digits(text: &str, digit_count: usize) -> Option<u32> {
    let is_valid = text.len() == digit_count && text.bytes().all(|byte| byte.is_ascii_digit());
    text.parse().ok().filter(|_| is_valid)
}

/// Splits off the leading `digit_count` digits, and the `separator` if it is between two fields.
fn split_field(text: &str, digit_count: usize, separator: char) -> Option<(u32, &str)> {
    let (digits, rest) = text.split_at_checked(digit_count)?;
    let next_field = rest.strip_prefix(separator).filter(|next| !next.is_empty());
    Some((
        parse_digits(digits, digit_count)?,
        next_field.unwrap_or(rest),
    ))
}

fn parse_date(text: &str) -> Option<NaiveDate> {
    let (year, rest) = split_field(text, 4, '-')?;
    let new_year = NaiveDate::from_yo_opt(year.cast_signed(), 1)?;
    if let Some(week_date) = rest.strip_prefix('W') {
        let (week, day) = split_field(week_date, 2, '-')?;
        let weekday = Weekday::try_from(parse_digits(day, 1)?.checked_sub(1)? as u8).ok()?;
        return NaiveDate::from_isoywd_opt(new_year.year(), week, weekday);
    }
    if let Some(ordinal) = parse_digits(rest, 3) {
        return new_year.with_ordinal(ordinal);
    }
    let (month, day) = split_field(rest, 2, '-')?;
    NaiveDate::from_ymd_opt(new_year.year(), month, parse_digits(day, 2)?)
}

/// Returns the time since midnight. `24:00` is the end of the day, and a leap second is the first
/// second of the next minute.
fn parse_time_of_day(text: &str) -> Option<TimeDelta> {
    let (mut rest, fraction) = text.split_once(['.', ',']).unwrap_or((text, "0"));
    let mut nanoseconds = 0;
    for (unit_seconds, max_value) in [(3600, 24), (60, 59), (1, 60)] {
        let (value, tail) = split_field(rest, 2, ':').filter(|(value, _)| *value <= max_value)?;
        let unit = unit_seconds * NANOSECONDS_PER_SECOND;
        nanoseconds += i128::from(value) * unit;
        rest = tail;
        if rest.is_empty() {
            let time =
                TimeDelta::nanoseconds((nanoseconds + scale_fraction(fraction, unit)?) as i64);
            return (!text.starts_with("24") || time == TimeDelta::days(1)).then_some(time);
        }
    }
    None
}

fn scale_fraction(digits: &str, unit: i128) -> Option<i128> {
    if !digits.bytes().all(|byte| byte.is_ascii_digit()) {
        return None;
    }
    let digits = &digits[..digits.len().min(MAX_FRACTION_DIGITS)];
    Some(digits.parse::<i128>().ok()? * unit / 10_i128.pow(digits.len() as u32))
}

fn parse_offset(text: &str) -> Option<TimeDelta> {
    if text.eq_ignore_ascii_case("Z") {
        return Some(TimeDelta::zero());
    }
    let (hours, minutes) = split_field(text.strip_prefix(['+', '-', MINUS_SIGN])?, 2, ':')?;
    let minutes = match minutes {
        "" => 0,
        digits => parse_digits(digits, 2)?,
    };
    let sign = if text.starts_with('+') { 1 } else { -1 };
    (hours < 24 && minutes < 60).then(|| TimeDelta::minutes(sign * i64::from(hours * 60 + minutes)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_format_of_one_instant_is_parsed() {
        let expected = DateTime::from_timestamp(1_798_891_200, 0).unwrap();
        for text in [
            "2027-01-02T12:00:00Z",
            "2027-01-02t12:00:00.000000000000000000001z",
            "2027-01-02T13:00:00+01",
            "2027-01-02T13:00:00+0100",
            "2027-01-02 13:00:00 +01:00",
            "2027-01-02T06:30\u{2212}05:30",
            "2027-01-02T17,5+05:30",
            "2027-01-02T13:00+01:00[Europe/Paris]",
            "2027-01-01T24:00-12",
            "2027-01-02T11:59:60Z",
            "20270102T130000+01",
            "20270102T12Z",
            "2027-002T12:00Z",
            "2027002T1200Z",
            "2026-W53-6T12:00Z",
            "2026W536T12Z",
        ] {
            assert_eq!(parse_iso8601(text), Ok(expected), "{text}");
        }
        let with_fraction = parse_iso8601("2027-01-02T12:00:00,25Z");
        assert_eq!(with_fraction, Ok(expected + TimeDelta::milliseconds(250)));
    }

    #[test]
    fn invalid_or_local_time_is_rejected() {
        for text in ["2027-01-02T12:00:00", "2027-01-02"] {
            assert_eq!(parse_iso8601(text), Err(TimeError::MissingOffset));
        }
        for text in [
            "",
            "1798891200",
            "2027-02-30T12:00Z",
            "2027-01T12:00Z",
            "2027-01-02T24:01Z",
            "2027-01-02T12:60Z",
            "2027-01-02T12:Z",
            "2027-01-02T12:00:00.Z",
            "2027-01-02T12:00+1",
            "2027-01-02T12:00+24",
            "2027-01-02T12:00Z+01",
            "2027-W53-1T12:00Z",
            "202é-01-02T12:00Z",
        ] {
            assert_eq!(parse_iso8601(text), Err(TimeError::InvalidFormat), "{text}");
        }
    }
}
