//! What a survey has learned of one column: for each reading, the first value that it cannot read.

use arrow::array::ArrayRef;

use super::cells::Cell;
use super::pieces::Piece;
use super::readings::{Look, Reading, Values};
use super::{numbers, shown};

/// How many of a piece's values decide what a column of text looks like.
const GLANCED_VALUES: usize = 16;

/// A value, to show in a message.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Example {
    pub file: usize,
    pub line: usize,
    pub shown: String,
    /// Whether it is rightly text, though it is all digits.
    pub is_code: bool,
}

#[derive(Clone, Debug)]
pub(super) struct Findings {
    pub readings: Vec<(Reading, Option<Example>)>,
    /// The first value with a point or a comma, where both marks could read it.
    pub marked: Option<Example>,
    /// The first word for NULL, where there was nothing else.
    pub marker: Option<Example>,
    /// How many rows are in pieces that look like numbers, times, and anything else.
    pub looks: [usize; 3],
}

impl Findings {
    pub fn new(candidates: Vec<Reading>) -> Findings {
        let readings = candidates.into_iter().map(|reading| (reading, None)).collect();
        Findings { readings, marked: None, marker: None, looks: [0; 3] }
    }

    pub fn survivors(&self) -> impl Iterator<Item = Reading> + Clone {
        self.readings.iter().filter(|(_, miss)| miss.is_none()).map(|(reading, _)| *reading)
    }

    /// Tries the surviving readings on a piece. Returns the piece's own findings, and its values by
    /// the first reading that suits them.
    pub fn examine(&self, values: Values, piece: &Piece) -> (Findings, (Reading, ArrayRef)) {
        let example = |cell: Cell| Example {
            file: piece.file,
            line: piece.line_at(values.text, cell.start as usize),
            shown: shown(cell.of(values.text)),
            is_code: numbers::is_code(cell.of(values.text)),
        };
        let (mut found, mut best) = (Findings::new(self.survivors().collect()), None::<(Reading, ArrayRef)>);
        let mut last_miss: Option<(u32, Example)> = None;
        for (reading, miss) in &mut found.readings {
            if best.as_ref().is_some_and(|(best, _)| best.implies(*reading)) {
                continue;
            }
            match values.read(*reading) {
                Ok(array) => drop(best.get_or_insert((*reading, array))),
                Err(cell) => {
                    // Most readings fail at one and the same value.
                    last_miss.take_if(|(start, _)| *start != cell.start);
                    *miss = Some(last_miss.get_or_insert_with(|| (cell.start, example(cell))).1.clone());
                }
            }
        }
        let first = |wanted: fn(&[u8]) -> bool| values.cells().find(|&cell| wanted(values.value(cell))).map(example);
        let look = match best.as_ref().map(|best| best.0) {
            Some(Reading::Null) => {
                found.marker = first(|value| !value.is_empty());
                Look::Missing
            }
            Some(Reading::Integer) => Look::Number,
            Some(Reading::Number(_) | Reading::Amount(_)) => {
                if self.marked.is_none() && found.survivors().count() > 1 {
                    found.marked = first(|value| value.contains(&b'.') || value.contains(&b','));
                }
                Look::Number
            }
            Some(Reading::Boolean) => Look::Boolean,
            Some(_) => Look::Time,
            None => Look::of_most(values.cells().take(GLANCED_VALUES).map(|cell| values.value(cell))),
        };
        match look {
            Look::Missing => {}
            Look::Number => found.looks[0] = values.cells().len(),
            Look::Time => found.looks[1] = values.cells().len(),
            Look::Boolean | Look::Text => found.looks[2] = values.cells().len(),
        }
        let as_text = || (Reading::Text, values.read(Reading::Text).expect("pieces are checked to be UTF-8"));
        (found, best.unwrap_or_else(as_text))
    }

    pub fn add(&mut self, later: Findings) {
        for (reading, miss) in later.readings {
            if let Some((_, own @ None)) = self.readings.iter_mut().find(|own| own.0 == reading) {
                *own = miss;
            }
        }
        self.marked = self.marked.take().or(later.marked);
        self.marker = self.marker.take().or(later.marker);
        self.looks.iter_mut().zip(later.looks).for_each(|(rows, more)| *rows += more);
    }

    /// The value that ended the last of the readings that are `wanted`.
    pub fn last_miss(&self, wanted: impl Fn(Reading) -> bool) -> Option<&Example> {
        self.readings.iter().filter(|(reading, _)| wanted(*reading)).filter_map(|(_, miss)| miss.as_ref()).max()
    }
}
