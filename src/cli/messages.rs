//! Errors, warnings and times, on standard error.

use std::io::Write;

use console::{measure_text_width, style};

use super::Failure;

/// Text from a file or a table must not reach the terminal as its commands.
pub fn printable(text: &str) -> String {
    let spelled = |c: char| if c.is_control() { c.escape_default().to_string() } else { c.to_string() };
    text.chars().map(spelled).collect()
}

fn printable_lines(text: &str) -> String {
    text.lines().map(|line| printable(&line.replace('\t', " "))).collect::<Vec<_>>().join("\n")
}

pub fn say(text: &str) {
    // If standard error is closed, there is nobody to tell.
    let _ = writeln!(std::io::stderr(), "{text}");
}

pub fn warn(warning: &str) {
    say(&format!("{} {}", style("Warning:").yellow().for_stderr(), printable_lines(warning)));
}

pub fn report_failure(failure: &Failure) {
    say(&format!("{} {}", style("Error:").red().for_stderr(), printable_lines(&failure.to_string())));
    if let Some(place) = failure.downcast_ref().and_then(warpframe::Error::place) {
        let [before, part, after] = place.excerpt.each_ref().map(|text| printable_lines(text));
        let before = format!("LINE {}: {before}", place.line);
        let marks = style("^".repeat(measure_text_width(&part).max(1))).red().for_stderr();
        say(&format!("{before}{part}{after}\n{}{marks}", " ".repeat(measure_text_width(&before))));
    }
}
