//! Parses modpoll's maps, which have no header: a `ref` row belongs to the preceding `poll` and
//! `device` rows.

use csv::StringRecord;

use super::columns::{Column, normalize_keyword};
use super::error::RecordError;
use super::sheet::Row;

const DEVICE_COLUMNS: [(Column, usize); 1] = [(Column::UnitId, 2)];
const POLL_COLUMNS: [(Column, usize); 2] = [(Column::Table, 1), (Column::Order, 4)];
const REF_COLUMNS: [(Column, usize); 6] = [
    (Column::Name, 1),
    (Column::Address, 2),
    (Column::Type, 3),
    (Column::Access, 4),
    (Column::Units, 5),
    (Column::Multiplier, 6),
];

pub(crate) fn parse_rows(records: impl Iterator<Item = StringRecord>) -> impl Iterator<Item = Row> {
    let (mut device, mut poll) = (StringRecord::new(), StringRecord::new());
    records.filter_map(move |record| {
        // A spreadsheet may have added leading empty columns.
        let mut cells: StringRecord = record.iter().skip_while(|cell| cell.is_empty()).collect();
        cells.set_position(record.position().cloned());
        match &*normalize_keyword(cells.get(0).filter(|first| !first.starts_with('#'))?) {
            "device" => device = cells,
            "poll" => poll = cells,
            "ref" => {
                let parts = [
                    (&device, &DEVICE_COLUMNS[..]),
                    (&poll, &POLL_COLUMNS),
                    (&cells, &REF_COLUMNS),
                ];
                let column_cells = parts.into_iter().flat_map(|(record, columns)| {
                    columns
                        .iter()
                        .filter_map(|(column, index)| Some((*column, record.get(*index)?)))
                });
                return Some(Row::new(&cells, column_cells));
            }
            // A title may precede the first device.
            _ if device.is_empty() && poll.is_empty() => {}
            _ => {
                return Some(Row::from_error(&cells, RecordError::UnknownModpollKeyword));
            }
        }
        None
    })
}
