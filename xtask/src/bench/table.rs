//! The Markdown table of one workload, a line at a time.

use super::engines::Speeds;
use super::options::Workload;

const LABEL_WIDTH: usize = 20;

/// One model's results. A run that failed has no speeds.
pub struct Row {
    pub label: String,
    pub bytes_per_token: u64,
    pub ours: Speeds,
    pub peer: Speeds,
}

type Getter = dyn Fn(&Row) -> Option<f64>;

struct Column {
    title: &'static str,
    value: Box<Getter>,
    show: fn(f64) -> String,
    /// Whether a mean over the models says anything.
    has_mean: bool,
}

pub struct Table {
    columns: Vec<Column>,
}

impl Table {
    /// `bandwidth` is in GB/s.
    pub fn new(work: &Workload, has_peer: bool, bandwidth: Option<f64>) -> Self {
        let gigabytes = |row: &Row| row.bytes_per_token as f64 / 1e9;
        let mut table = Self { columns: Vec::new() };
        table.add("GB/token", move |row| Some(gigabytes(row)), |size| format!("{size:.2}"), false);
        if work.prompt > 0 {
            table.add_part("Prefill", |speeds| speeds.prefill_tps, has_peer);
        }
        if work.generate > 0 {
            table.add_part("Decode", |speeds| speeds.decode_tps, has_peer);
        }
        // Several sequences share each read of the weights, so their speed says nothing about bandwidth.
        if let Some(bandwidth) = bandwidth.filter(|_| work.generate > 0 && work.parallel == 1) {
            let share =
                move |row: &Row, speeds: &Speeds| Some(speeds.decode_tps? * gigabytes(row) / bandwidth);
            let percent = |share: f64| format!("{:.0}%", share * 100.0);
            table.add("Bandwidth", move |row| share(row, &row.ours), percent, true);
            if has_peer {
                table.add("llama.cpp", move |row| share(row, &row.peer), percent, true);
            }
        }
        table
    }

    fn add_part(&mut self, title: &'static str, speed: fn(&Speeds) -> Option<f64>, has_peer: bool) {
        let tokens = |speed: f64| format!("{speed:.0$}", usize::from(speed < 99.95));
        self.add(title, move |row| speed(&row.ours), tokens, true);
        if has_peer {
            self.add("llama.cpp", move |row| speed(&row.peer), tokens, true);
            let ratio = move |row: &Row| Some(speed(&row.ours)? / speed(&row.peer)?);
            self.add("Ratio", ratio, |ratio| format!("{ratio:.2}×"), true);
        }
    }

    fn add(
        &mut self,
        title: &'static str,
        value: impl Fn(&Row) -> Option<f64> + 'static,
        show: fn(f64) -> String,
        has_mean: bool,
    ) {
        self.columns.push(Column { title, value: Box::new(value), show, has_mean });
    }

    pub fn head(&self) -> String {
        let rule = self.line(&"-".repeat(LABEL_WIDTH), |column| "-".repeat(column.title.len() - 1) + ":");
        format!("{}\n{rule}", self.line("Model", |column| column.title.into()))
    }

    pub fn row(&self, row: &Row) -> String {
        self.line(&row.label, |column| (column.value)(row).map_or("failed".into(), column.show))
    }

    /// A column with a failure has no mean, since that would be of other models than its neighbours'.
    pub fn means(&self, rows: &[Row]) -> String {
        self.line("Geometric mean", |column| {
            let logs: Option<f64> = rows.iter().map(|row| (column.value)(row).map(f64::ln)).sum();
            let mean = logs.filter(|_| column.has_mean).map(|sum| (sum / rows.len() as f64).exp());
            mean.map(column.show).unwrap_or_default()
        })
    }

    fn line(&self, label: &str, cell: impl Fn(&Column) -> String) -> String {
        let cells = self.columns.iter().map(|column| format!(" {:>1$} |", cell(column), column.title.len()));
        format!("| {label:LABEL_WIDTH$} |{}", cells.collect::<String>())
    }
}

#[cfg(test)]
mod tests {
    use super::super::options::Backend;
    use super::*;

    fn cells(line: String) -> String {
        line.split('|').map(str::trim).collect::<Vec<_>>().join("|")
    }

    #[test]
    fn ratios_shares_and_means() {
        let (backend, threads) = (Backend::Gpu, None);
        let work =
            Workload { backend, threads, prompt: 0, generate: 8, depth: 0, parallel: 1, repetitions: 1 };
        let decode = |decode_tps| Speeds { decode_tps, ..Speeds::default() };
        let row = |ours, peer| Row {
            label: "m".into(),
            bytes_per_token: 2_000_000_000,
            ours: decode(ours),
            peer: decode(peer),
        };
        let table = Table::new(&work, true, Some(1000.0));
        let rows = [row(Some(400.0), Some(50.0)), row(Some(100.0), Some(200.0)), row(Some(200.0), None)];
        assert_eq!(cells(table.row(&rows[0])), "|m|2.00|400|50.0|8.00×|80%|10%|");
        assert_eq!(cells(table.row(&rows[2])), "|m|2.00|200|failed|failed|40%|failed|");
        assert_eq!(cells(table.means(&rows[..2])), "|Geometric mean||200|100|2.00×|40%|20%|");
        assert_eq!(cells(table.means(&rows)), "|Geometric mean||200|||40%||");
    }
}
