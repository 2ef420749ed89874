//! Parses address notations and converts them to zero-based wire addresses.

use std::collections::BTreeSet;

use super::Addressing;
use super::columns::{AddressHeading, Column, find_by_spelling};
use super::error::{ImportError, RowError};
use super::sheet::Sheet;
use crate::connectors::modbus::point::{ByteOrder, RegisterTable};

/// Neuron's byte order suffixes, in which `LL` is the default order.
const NEURON_BYTE_ORDERS: &[(ByteOrder, &str)] = &[
    (ByteOrder::Abcd, "ll l"),
    (ByteOrder::Dcba, "bb b"),
    (ByteOrder::Badc, "lb"),
    (ByteOrder::Cdab, "bl"),
];
const MAX_ADDRESS: u32 = 65_535;

#[derive(Debug, Clone, Copy, PartialEq)]
enum Notation {
    /// The field is the digit count.
    Decimal(usize),
    Hexadecimal,
    /// `4x0001`.
    Prefixed(RegisterTable),
    /// Neuron's `1!400001`.
    Modicon(usize),
    /// `%MW100`, which counts words on some PLCs and bytes on others.
    MemoryWord,
}

/// A parsed address cell.
#[derive(Debug)]
pub(super) struct ParsedAddress {
    notation: Notation,
    number: u32,
    /// The register count of a range such as `0x000C~0x0013`.
    pub range_length: Option<u32>,
    /// The text after a dot: a bit index, or a string's length in bytes.
    pub suffix: Option<String>,
    pub order: Option<ByteOrder>,
}

/// The address convention of one file.
pub(super) struct AddressConvention {
    addressing: Addressing,
    is_hexadecimal: bool,
    /// Whether the file has table prefixes such as `4x0001`. If so, `0x0001` is a coil and not
    /// hexadecimal.
    has_table_prefixes: bool,
    /// The number of the first entry in the prefixed notation, 0 or 1.
    prefixed_base: u32,
    /// Whether every address is formatted like `30.0`, as by a spreadsheet. The suffix is then not
    /// a bit index.
    has_zero_fractions: bool,
    /// Whether zero-based addressing, the config's default, was assumed without evidence.
    pub is_assumed: bool,
}

impl AddressConvention {
    pub(super) fn detect(
        sheet: &Sheet,
        explicit_addressing: Option<Addressing>,
    ) -> Result<Self, ImportError> {
        let mut convention = Self {
            addressing: explicit_addressing.unwrap_or(Addressing::ZeroBased),
            is_hexadecimal: sheet.address_heading == AddressHeading::Hexadecimal,
            has_table_prefixes: false,
            prefixed_base: 1,
            has_zero_fractions: false,
            is_assumed: false,
        };
        let cells: Vec<_> = sheet
            .rows
            .iter()
            .filter_map(|row| Some((row.line, row.get(Column::Address)?)))
            .filter_map(|(line, cell)| Some((line, cell, convention.parse_address(cell).ok()?)))
            .collect();
        let find_cell = |predicate: fn(&ParsedAddress) -> bool| {
            cells
                .iter()
                .find(|(.., parsed_address)| predicate(parsed_address))
        };
        convention.has_table_prefixes =
            find_cell(|cell| matches!(cell.notation, Notation::Prefixed(_))).is_some();
        let has_prefixed_zero =
            find_cell(|cell| matches!(cell.notation, Notation::Prefixed(_)) && cell.number == 0)
                .is_some();
        convention.prefixed_base = u32::from(
            !explicit_addressing.map_or(has_prefixed_zero, |explicit_addressing| {
                explicit_addressing == Addressing::ZeroBased
            }),
        );
        convention.reject_ambiguous_notations(sheet)?;
        let types: BTreeSet<_> = sheet.rows.iter().map(|row| row.get(Column::Type)).collect();
        convention.has_zero_fractions = types.len() > 1
            && find_cell(|cell| !cell.suffix.as_deref().is_some_and(is_all_zeros)).is_none();
        if explicit_addressing.is_some() || sheet.address_heading == AddressHeading::Wire {
            return Ok(convention);
        }
        if let Some((line, cell, _)) = find_cell(|cell| cell.notation == Notation::MemoryWord) {
            return Err(ImportError::AmbiguousMemoryAddress {
                line: *line,
                address: (*cell).into(),
            });
        }
        let Some((line, cell, first)) =
            find_cell(ParsedAddress::is_modicon_candidate).or(find_cell(ParsedAddress::is_decimal))
        else {
            return Ok(convention);
        };
        if !first.is_modicon_candidate()
            && find_cell(|cell| cell.is_decimal() && cell.number == 0).is_some()
        {
            return Ok(convention);
        }
        if find_cell(|cell| cell.is_decimal() && cell.number > 300_000).is_some() {
            convention.addressing = Addressing::Modicon;
        } else if first.is_modicon_candidate() {
            return Err(ImportError::AmbiguousModiconAddress {
                line: *line,
                address: (*cell).into(),
            });
        } else if sheet.address_heading == AddressHeading::Number {
            return Err(ImportError::AmbiguousRegisterNumber {
                line: *line,
                register: (*cell).into(),
            });
        } else {
            convention.is_assumed = true;
        }
        Ok(convention)
    }

    /// Rejects the file if an address is in scientific notation or is unmarked hexadecimal, since
    /// the other addresses may then be misread too.
    fn reject_ambiguous_notations(&self, sheet: &Sheet) -> Result<(), ImportError> {
        for row in &sheet.rows {
            let (line, cell) = (row.line, row.get(Column::Address).unwrap_or_default());
            if !cell.starts_with(|c: char| c.is_ascii_digit()) {
                continue;
            }
            if cell.contains("E+") || cell.contains("e+") {
                return Err(ImportError::ScientificNotation {
                    line,
                    address: cell.into(),
                });
            }
            if parse_hexadecimal(cell).is_some() && self.parse_address(cell).is_err() {
                return Err(ImportError::UnmarkedHexadecimal {
                    line,
                    address: cell.into(),
                });
            }
        }
        Ok(())
    }

    pub(crate) fn parse_address(&self, cell: &str) -> Result<ParsedAddress, RowError> {
        let create_error = || RowError::InvalidAddress { cell: cell.into() };
        let text: String = cell
            .chars()
            .filter(|c| !c.is_whitespace() && *c != '\'')
            .collect();
        let text = text.to_ascii_lowercase();
        let (text, order) = match text.split_once('#') {
            Some((text, code)) => (
                text,
                Some(find_by_spelling(NEURON_BYTE_ORDERS, code).ok_or_else(create_error)?),
            ),
            None => (&*text, None),
        };
        let (start, end) = text.split_once(['~', '-', '–']).unwrap_or((text, ""));
        let (start, suffix) = split_suffix(start);
        let (notation, number) = self.parse_number(&start).ok_or_else(create_error)?;
        let last = match notation {
            _ if end.is_empty() => None,
            Notation::Hexadecimal => Some(parse_hexadecimal(
                end.trim_start_matches("0x").trim_end_matches('h'),
            )),
            _ => Some(
                self.parse_number(&split_suffix(end).0)
                    .map(|(_, number)| number),
            ),
        };
        let range_length = last.map(|last| last?.checked_sub(number)?.checked_add(1));
        Ok(ParsedAddress {
            notation,
            number,
            range_length: range_length
                .map(|range_length| range_length.ok_or_else(create_error))
                .transpose()?,
            suffix: suffix.filter(|_| !self.has_zero_fractions),
            order,
        })
    }

    fn parse_number(&self, text: &str) -> Option<(Notation, u32)> {
        if let Some((_unit, digits)) = text.split_once('!') {
            return Some((Notation::Modicon(digits.len()), parse_decimal(digits)?));
        }
        if let Some(digits) = text.strip_prefix("%mw") {
            return Some((Notation::MemoryWord, parse_decimal(digits)?));
        }
        match text.split_once('x') {
            Some(("0", digits)) if !self.has_table_prefixes => {
                Some((Notation::Hexadecimal, parse_hexadecimal(digits)?))
            }
            Some((table, digits)) => Some((
                Notation::Prefixed(get_modicon_table(parse_decimal(table)?)?),
                parse_decimal(digits)?,
            )),
            None if self.is_hexadecimal || text.ends_with('h') => Some((
                Notation::Hexadecimal,
                parse_hexadecimal(text.trim_end_matches('h'))?,
            )),
            None => Some((Notation::Decimal(text.len()), parse_decimal(text)?)),
        }
    }

    /// Returns the wire address, and the table if the notation specifies one.
    pub(crate) fn resolve_wire_address(
        &self,
        parsed_address: &ParsedAddress,
        is_bool: bool,
    ) -> Result<(u32, Option<RegisterTable>), RowError> {
        let number = parsed_address.number;
        let (address, table) = match (parsed_address.notation, self.addressing) {
            (Notation::Prefixed(table), _) => (number.checked_sub(self.prefixed_base), Some(table)),
            (Notation::Modicon(digits), _) | (Notation::Decimal(digits), Addressing::Modicon) => {
                let (table, first) = resolve_modicon_base(number, digits, is_bool)
                    .ok_or(RowError::InvalidTablePrefix { number })?;
                (number.checked_sub(first), Some(table))
            }
            (_, Addressing::OneBased) => (number.checked_sub(1), None),
            _ => (Some(number), None),
        };
        let address = address.filter(|address| *address <= MAX_ADDRESS);
        Ok((
            address.ok_or(RowError::AddressOutOfRange { number })?,
            table,
        ))
    }
}

impl ParsedAddress {
    fn is_decimal(&self) -> bool {
        matches!(self.notation, Notation::Decimal(_))
    }

    fn is_modicon_candidate(&self) -> bool {
        matches!(self.notation, Notation::Decimal(digits @ 5..) if digits > 5 || get_modicon_table(self.number / 10_000).is_some())
    }
}

/// Splits `text` into number and suffix. Three digits after a dot or a comma are a thousands group,
/// since no bit index has three digits.
fn split_suffix(text: &str) -> (String, Option<String>) {
    match text.split_once(['.', ',']) {
        Some((high, low)) if high.len() <= 3 && low.len() == 3 && parse_decimal(low).is_some() => {
            (format!("{high}{low}"), None)
        }
        Some((number, suffix)) => (number.to_owned(), Some(suffix.to_owned())),
        None => (text.to_owned(), None),
    }
}

pub(crate) fn is_all_zeros(digits: &str) -> bool {
    digits.bytes().all(|digit| digit == b'0')
}

fn parse_decimal(digits: &str) -> Option<u32> {
    digits.parse().ok()
}

fn parse_hexadecimal(digits: &str) -> Option<u32> {
    u32::from_str_radix(digits, 16).ok()
}

fn get_modicon_table(digit: u32) -> Option<RegisterTable> {
    match digit {
        0 => Some(RegisterTable::Coil),
        1 => Some(RegisterTable::Discrete),
        3 => Some(RegisterTable::Input),
        4 => Some(RegisterTable::Holding),
        _ => None,
    }
}

/// Returns the table of a Modicon address, and the number of that table's first entry.
fn resolve_modicon_base(number: u32, digits: usize, is_bool: bool) -> Option<(RegisterTable, u32)> {
    let table_size = if digits > 5 { 100_000 } else { 10_000 };
    match get_modicon_table(number / table_size) {
        Some(table) if is_bool || !table.is_bit_table() => {
            Some((table, number / table_size * table_size + 1))
        }
        // Some files continue the numbering of holding registers past 49999.
        _ if number >= 50_000 => Some((RegisterTable::Holding, 40_001)),
        table => Some((table?, number / table_size * table_size + 1)),
    }
}
