//! A spreadsheet of devices, as CSV.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;
use std::net::IpAddr;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use csv::{ReaderBuilder, StringRecord, Trim};
use hibernal_config::Config;
use ipnet::IpNet;

use super::inventory::{Entry, Inventory};

const LARGEST: u64 = 16 << 20;
const MOST_DEVICES: usize = 10_000;
/// A title and notes may stand above the headings.
const HEADINGS_WITHIN: usize = 30;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Column {
    Name,
    Address,
    Gateway,
    Label(String),
    Value(String),
}

/// What an import has done.
#[derive(Debug, Default, PartialEq)]
pub struct Summary {
    /// How many devices are new, have changed, and are as they were.
    pub counts: [usize; 3],
    /// What was left out or assumed.
    pub warnings: BTreeSet<String>,
}

/// The text of a file. Spreadsheets save in the system's code page unless they are told otherwise.
pub fn read(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    std::fs::File::open(path)?.take(LARGEST + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= LARGEST, "it has more than {} MiB", LARGEST >> 20);
    let mut detector = chardetng::EncodingDetector::new();
    detector.feed(&bytes, true);
    let text = detector.guess(None, true).decode(&bytes).0;
    ensure!(!text.contains('\0'), "it is not text; save the spreadsheet as CSV");
    Ok(text.into_owned())
}

/// Puts the rows of `text` into `inventory`. An empty cell unsets its field, and a column that is absent leaves it
/// alone. A device that is only in `flashed` starts from its entry there.
pub fn merge(text: &str, flashed: &Inventory, inventory: &mut Inventory) -> Result<Summary> {
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    let (headings, rows) = table(&text)?;
    let (mut summary, mut seen) = (Summary::default(), BTreeMap::new());
    let columns = columns(&headings, &mut summary.warnings)?;
    let filled = rows.iter().filter(|row| row.iter().any(|cell| !cell.trim().is_empty()) && **row != headings);
    for row in filled {
        let line = row.position().map_or(0, csv::Position::line);
        let mut take = || {
            let is_headed = |place| headings.get(place).is_some_and(|heading: &str| !heading.trim().is_empty());
            let stray = row.iter().enumerate().skip(headings.len()).any(|(_, cell)| !cell.trim().is_empty());
            ensure!(
                !stray,
                "it has more cells than there are headings; put quotes around a cell with a separator in it"
            );
            if row.iter().enumerate().any(|(place, cell)| !is_headed(place) && !cell.trim().is_empty()) {
                summary.warnings.insert("a column with no heading is left out".into());
            }
            let cell = |column| columns.get(&column).map(|&place| row.get(place).unwrap_or_default());
            let name = cell(Column::Name).unwrap_or_default().trim();
            ensure!(!name.is_empty(), "it has no name");
            if let Some(first) = seen.insert(name.to_owned(), line) {
                bail!("{name} is also in line {first}");
            }
            ensure!(seen.len() <= MOST_DEVICES, "a file may have {MOST_DEVICES} devices");
            let before = inventory.get(name).or(flashed.get(name)).cloned();
            let mut entry = before.clone().unwrap_or_default();
            for (column, &place) in &columns {
                set(&mut entry, column, row.get(place).unwrap_or_default(), &mut summary.warnings)?;
            }
            let mut config = Config::named(name);
            entry.clone().replace_in(&mut config);
            config.check().map_err(anyhow::Error::msg)?;
            summary.counts[before.map_or(0, |before| if before == entry { 2 } else { 1 })] += 1;
            inventory.insert(name.to_owned(), entry);
            Ok(())
        };
        take().with_context(|| format!("line {line}"))?;
    }
    ensure!(!seen.is_empty(), "it has headings and no devices");
    Ok(summary)
}

/// The headings and the rows below them, by the separator that gives a heading `name`.
fn table(text: &str) -> Result<(StringRecord, Vec<StringRecord>)> {
    let reader = |separator, trim| {
        ReaderBuilder::new()
            .delimiter(separator)
            .has_headers(false)
            .flexible(true)
            .trim(trim)
            .from_reader(text.as_bytes())
    };
    let is_headings = |row: &StringRecord| row.iter().any(|cell| cell.trim().eq_ignore_ascii_case("name"));
    let find = |separator| {
        let rows = reader(separator, Trim::None).into_records().take(HEADINGS_WITHIN).map_while(Result::ok);
        rows.enumerate().find(|(_, row)| is_headings(row)).map(|(place, row)| (separator, place, row))
    };
    let best = b"|\t;,".iter().copied().filter_map(find).max_by_key(|(.., headings)| headings.len());
    let (separator, place, headings) =
        best.context("no row has the heading `name`; the others are address, gateway, labels.KEY and values.KEY")?;
    // Whoever types spaces around the headings types them around the cells.
    let trim = if headings.iter().any(|cell| cell.trim() != cell) { Trim::All } else { Trim::None };
    let mut rows = reader(separator, trim).into_records().skip(place).collect::<Result<Vec<_>, _>>()?;
    // A quote that is never closed swallows all rows after it.
    let last = rows.last().and_then(StringRecord::position).expect("there are headings");
    let rest = &text[last.byte() as usize..];
    let is_open = rest.matches('"').count() % 2 == 1 && rest.split(char::from(separator)).any(|it| it.starts_with('"'));
    ensure!(!is_open, "line {}: a quote is never closed", last.line());
    Ok((rows.remove(0), rows))
}

/// Each known column's place.
fn columns(headings: &StringRecord, warnings: &mut BTreeSet<String>) -> Result<BTreeMap<Column, usize>> {
    let mut columns = BTreeMap::new();
    for (place, heading) in headings.iter().map(str::trim).enumerate().filter(|(_, heading)| !heading.is_empty()) {
        let (kind, key) = heading.split_once('.').map_or((heading, None), |(kind, key)| (kind, Some(key.to_owned())));
        let column = match (kind.to_lowercase().as_str(), key) {
            ("name", None) => Column::Name,
            ("address", None) => Column::Address,
            ("gateway", None) => Column::Gateway,
            ("labels", Some(key)) => Column::Label(key),
            ("values", Some(key)) => Column::Value(key),
            ("label" | "labels" | "value" | "values", _) => {
                bail!("write the heading {heading:?} as labels.KEY or values.KEY")
            }
            _ => {
                warnings.insert(format!(
                    "the column {heading:?} is left out: it is not name, address, gateway, labels.KEY or values.KEY"
                ));
                continue;
            }
        };
        ensure!(columns.insert(column, place).is_none(), "two columns have the heading {heading:?}");
    }
    Ok(columns)
}

fn set(entry: &mut Entry, column: &Column, cell: &str, warnings: &mut BTreeSet<String>) -> Result<()> {
    let given = Some(cell.trim()).filter(|text| !text.is_empty());
    match (column, given) {
        (Column::Name, _) => {}
        (Column::Address, None) => (entry.address, entry.gateway) = (None, None),
        (Column::Address, Some(text)) => entry.address = Some(address(text, warnings)?),
        (Column::Gateway, _) => {
            entry.gateway =
                given.map(str::parse).transpose().map_err(|_| anyhow!("gateway: {cell:?} is not an IP address"))?;
        }
        (Column::Label(key), Some(text)) => drop(entry.labels.insert(key.clone(), text.into())),
        (Column::Value(key), Some(_)) => drop(entry.values.insert(key.clone(), cell.into())),
        (Column::Label(key), None) => drop(entry.labels.remove(key)),
        (Column::Value(key), None) => drop(entry.values.remove(key)),
    }
    Ok(())
}

fn address(text: &str, warnings: &mut BTreeSet<String>) -> Result<IpNet> {
    let Ok(bare) = text.parse::<IpAddr>() else {
        return hibernal_config::parse_address(text).map_err(|problem| anyhow!("address: {problem}"));
    };
    let length = if bare.is_ipv4() { 24 } else { 64 };
    warnings.insert(format!("an address with no prefix length is taken to be /{length}"));
    Ok(IpNet::new(bare, length)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    const CLEAN: &str =
        "name,address,labels.site,values.motto\nshed,192.0.2.7/24,Köln,\"a \"\"b\"\",\nc\"\nbarn,,Zürich,007\n";

    fn imported(bytes: &[u8]) -> Result<Inventory, String> {
        let (file, mut inventory) = (tempfile::NamedTempFile::new().unwrap(), Inventory::new());
        std::fs::write(&file, bytes).unwrap();
        let merged = read(file.path()).and_then(|text| merge(&text, &Inventory::new(), &mut inventory));
        merged.map(|_| inventory).map_err(|error| format!("{error:#}"))
    }

    #[test]
    fn it_reads_the_same_however_it_was_saved() {
        let clean = imported(CLEAN.as_bytes()).unwrap();
        assert_eq!((&*clean["shed"].values["motto"], &*clean["barn"].values["motto"]), ("a \"b\",\nc", "007"));
        assert_eq!((&*clean["shed"].labels["site"], clean["barn"].address), ("Köln", None));
        for seed in 0..200 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let separator = [",", ";", "\t"][rng.usize(..3)];
            let title = ["", "Our sites\n\n", "sep=,\n", ",,,\n"][rng.usize(..4)];
            let text = format!(
                "{title}{}{}",
                CLEAN.replace("name", ["name", "Name"][rng.usize(..2)]),
                [",,,\n\n", ""][rng.usize(..2)]
            );
            let text = text.replace(',', separator).replace(&format!("\"{separator}\nc"), "\",\nc");
            let text = text.replace('\n', ["\n", "\r\n", "\r"][rng.usize(..3)]);
            let bytes = match rng.u8(..4) {
                0 => text.into_bytes(),
                1 => format!("\u{feff}{text}").into_bytes(),
                2 => format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect(),
                _ => encoding_rs::WINDOWS_1252.encode(&text).0.into_owned(),
            };
            assert_eq!(imported(&bytes).as_ref(), Ok(&clean), "seed {seed}");
        }
    }

    #[test]
    fn a_mistake_is_named_with_its_line() {
        for (text, cause) in [
            ("host\nshed", "no row has the heading `name`"),
            ("name\nshed\nbarn\nshed", "line 4: shed is also in line 2"),
            ("name\n../shed", "line 2: name:"),
            ("name,address\n,192.0.2.7/24", "line 2: it has no name"),
            ("name,address\nshed,192.0.2.700", "line 2: address:"),
            ("name,label.site\nshed,a", "as labels.KEY"),
            ("name,values.a,values.a\nshed,a,b", "two columns"),
            ("name,values.a\nshed,a,b", "line 2: it has more cells"),
            ("name,values.a\nshed,\"a\nbarn,b\n", "line 2: a quote is never closed"),
            ("name\n", "no devices"),
            ("PK\u{3}\u{4}\0", "save the spreadsheet as CSV"),
        ] {
            let error = imported(text.as_bytes()).unwrap_err();
            assert!(error.contains(cause), "{error}");
        }
    }

    #[test]
    fn a_later_file_changes_only_its_own_columns_and_rows() {
        let mut inventory = imported(CLEAN.as_bytes()).unwrap();
        let summary =
            merge("name,labels.site,notes\nshed,,old\nloft,Bonn,", &Inventory::new(), &mut inventory).unwrap();
        assert_eq!((summary.counts, summary.warnings.len(), inventory.len()), ([1, 1, 0], 1, 3));
        let Entry { address, labels, values, .. } = &inventory["shed"];
        assert!(address.is_some() && labels.is_empty() && values.len() == 1);
    }
}
