//! Waits for a statement: shows its progress on a terminal, and gives up on Ctrl-C.

use std::io::{self, IsTerminal};
use std::time::Duration;

use console::Term;
use datafusion::common::runtime::SpawnedTask;
use indicatif::{HumanBytes, HumanCount, ProgressBar, ProgressStyle};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::time::{Instant, sleep_until};
use warpframe::{Activity, Iteration, Progress};

use super::{Failure, memory};

/// A quicker statement shows nothing.
const FIRST_DRAWING: Duration = Duration::from_millis(400);
const BETWEEN_DRAWINGS: Duration = Duration::from_millis(100);

pub struct Waiting {
    progress: Progress,
    interrupts: Option<Signal>,
    started: Instant,
    next_drawing: Option<Instant>,
    bar: Option<ProgressBar>,
}

/// What to say, and how much of how much is done.
fn describe(activity: Option<Activity>) -> (String, Option<(u64, u64)>) {
    match activity {
        Some(Activity::Surveying { bytes, of }) => {
            (format!("reading {} of {}", HumanBytes(bytes), HumanBytes(of)), Some((bytes, of)))
        }
        Some(Activity::Scanning { rows, of }) => {
            (format!("scanned {} rows", HumanCount(rows)), of.filter(|&of| rows < of).map(|of| (rows, of)))
        }
        Some(Activity::Fitting { algorithm, iteration: Some(Iteration { done, most, loss }) }) => {
            let loss = loss.map_or(String::new(), |loss| format!(", loss {loss:.5}"));
            (format!("{algorithm}: iteration {done} of {most}{loss}"), Some((done as u64, most as u64)))
        }
        Some(Activity::Fitting { algorithm, .. }) => (format!("fitting {algorithm}"), None),
        _ => ("planning".into(), None),
    }
}

impl Waiting {
    pub fn new(progress: Progress, catches_interrupts: bool) -> io::Result<Waiting> {
        let (interrupts, started) =
            (catches_interrupts.then(|| signal(SignalKind::interrupt())).transpose()?, Instant::now());
        let next_drawing = io::stderr().is_terminal().then_some(started + FIRST_DRAWING);
        Ok(Waiting { progress, interrupts, started, next_drawing, bar: None })
    }

    /// Dropping `work` is what cancels it.
    pub async fn on<T>(&mut self, work: impl Future<Output = T>) -> Result<T, Failure> {
        let mut work = std::pin::pin!(work);
        loop {
            let (interrupts, next_drawing) = (&mut self.interrupts, self.next_drawing);
            tokio::select! {
                                        biased;
                                        Some(()) = async { interrupts.as_mut()?.recv().await } => {
                        Term::stderr().clear_line()?;
            memory::give_back();
                        return Err("the statement was cancelled".into());
                        }
                                        () = async { sleep_until(next_drawing.unwrap_or(self.started)).await }, if next_drawing.is_some() => self.draw()?,
                                        outcome = &mut work => return Ok(outcome),
                                    }
        }
    }

    /// For work that may not yield for a long time, as planning does not.
    pub async fn on_task<T: Send + 'static>(
        &mut self,
        work: impl Future<Output = T> + Send + 'static,
    ) -> Result<T, Failure> {
        match self.interrupts.is_some() || self.next_drawing.is_some() {
            true => Ok(self.on(SpawnedTask::spawn(work)).await??),
            false => Ok(work.await),
        }
    }

    fn draw(&mut self) -> Result<(), Failure> {
        let (message, fraction) = describe(self.progress.activity());
        let template = if fraction.is_some() {
            "{percent:>3}% {bar:20.cyan} {elapsed} {wide_msg}"
        } else {
            "{spinner} {elapsed} {wide_msg}"
        };
        let bar = self.bar.get_or_insert_with(|| ProgressBar::no_length().with_elapsed(self.started.elapsed()));
        bar.set_style(ProgressStyle::with_template(template)?);
        let (done, of) = fraction.unwrap_or((0, 1));
        bar.update(|state| {
            state.set_len(of);
            state.set_pos(done);
        });
        bar.set_message(message);
        // At the end of the full line, the terminal's echo of Ctrl-C would start another.
        Term::stderr().write_str("\r")?;
        self.next_drawing = Some(Instant::now() + BETWEEN_DRAWINGS);
        Ok(())
    }

    /// For good, since results are about to take its place.
    pub fn hide(&mut self) {
        self.next_drawing = None;
        self.bar.take().inspect(ProgressBar::finish_and_clear);
    }
}

impl Drop for Waiting {
    fn drop(&mut self) {
        self.hide();
    }
}
