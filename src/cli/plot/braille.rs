//! A plotters backend whose pixels are the dots of Braille characters.

use std::convert::Infallible;
use std::fmt;

use plotters::style::RGBColor;
use plotters_backend::text_anchor::{HPos, VPos};
use plotters_backend::{BackendColor, BackendCoord, BackendStyle, BackendTextStyle, DrawingBackend, DrawingErrorKind};

/// The dots across and down one character.
pub const CELL: (u32, u32) = (2, 4);
/// Each dot's bit in a character of the Braille block, by column and row.
const DOTS: [[u32; 4]; 2] = [[0x01, 0x02, 0x04, 0x40], [0x08, 0x10, 0x20, 0x80]];
const NO_DOTS: u32 = 0x2800;

type Drawn<T = ()> = Result<T, DrawingErrorKind<Infallible>>;

#[derive(Clone, Copy, Default)]
struct Cell {
    dots: u32,
    colour: Option<RGBColor>,
    letter: Option<char>,
}

pub struct Canvas {
    lines: Vec<Vec<Cell>>,
}

/// In the nearest of the terminal's 6 × 6 × 6 colours.
pub fn coloured(character: char, RGBColor(red, green, blue): RGBColor) -> String {
    let level = |value: u8| value.saturating_sub(35) / 40;
    console::style(character).color256(16 + 36 * level(red) + 6 * level(green) + level(blue)).to_string()
}

impl Canvas {
    pub fn new(columns: usize, rows: usize) -> Canvas {
        Canvas { lines: vec![vec![Cell::default(); columns]; rows] }
    }

    fn cell(&mut self, (x, y): BackendCoord) -> Option<&mut Cell> {
        let [column, row] = [u32::try_from(x).ok()? / CELL.0, u32::try_from(y).ok()? / CELL.1];
        self.lines.get_mut(row as usize)?.get_mut(column as usize)
    }
}

impl DrawingBackend for &mut Canvas {
    type ErrorType = Infallible;

    fn get_size(&self) -> (u32, u32) {
        (CELL.0 * self.lines[0].len() as u32, CELL.1 * self.lines.len() as u32)
    }

    fn ensure_prepared(&mut self) -> Drawn {
        Ok(())
    }

    fn present(&mut self) -> Drawn {
        Ok(())
    }

    fn draw_pixel(&mut self, (x, y): BackendCoord, BackendColor { alpha, rgb }: BackendColor) -> Drawn {
        // Lines are drawn with soft edges, and a dot is either there or not.
        if let Some(cell) = self.cell((x, y)).filter(|_| alpha >= 0.5) {
            cell.dots |= DOTS[x as usize % DOTS.len()][y as usize % DOTS[0].len()];
            cell.colour = (rgb != (0, 0, 0)).then_some(RGBColor(rgb.0, rgb.1, rgb.2)).or(cell.colour);
        }
        Ok(())
    }

    fn draw_circle<S: BackendStyle>(&mut self, centre: BackendCoord, _: u32, style: &S, _: bool) -> Drawn {
        self.draw_pixel(centre, style.color())
    }

    fn draw_text<S: BackendTextStyle>(&mut self, text: &str, style: &S, (x, y): BackendCoord) -> Drawn {
        let (width, step) = (self.estimate_text_size(text, style)?.0 as i32, CELL.0 as usize);
        let left = match style.anchor().h_pos {
            HPos::Left => x,
            HPos::Center => x - width / 2 + 1,
            HPos::Right => x - width,
        };
        let below = if matches!(style.anchor().v_pos, VPos::Top) { CELL.1 as i32 / 2 } else { 0 };
        for (x, letter) in (left.max(0)..).step_by(step).zip(text.chars()) {
            self.cell((x, y + below)).into_iter().for_each(|cell| cell.letter = Some(letter));
        }
        Ok(())
    }

    fn estimate_text_size<S: BackendTextStyle>(&self, text: &str, _: &S) -> Drawn<(u32, u32)> {
        Ok((CELL.0 * text.chars().count() as u32, CELL.1))
    }
}

impl fmt::Display for Canvas {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let shown = |cell: &Cell| match (
            cell.letter,
            char::from_u32(NO_DOTS + cell.dots).filter(|_| cell.dots > 0),
            cell.colour,
        ) {
            (None, Some(dots), Some(colour)) => coloured(dots, colour),
            (letter, dots, _) => letter.or(dots).unwrap_or(' ').to_string(),
        };
        self.lines.iter().try_for_each(|line| writeln!(f, "{}", line.iter().map(shown).collect::<String>().trim_end()))
    }
}
