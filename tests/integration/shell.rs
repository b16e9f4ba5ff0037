//! The shell in a pseudo-terminal, whose screen an emulator keeps.

use std::io::{Read, Write};
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use portable_pty::{Child, CommandBuilder, MasterPty, PtySize, native_pty_system};

use crate::command::{outcome, stdout, warpframe};

const WIDTH: u16 = 80;
const PROMPT: &str = "warpframe>";

struct Terminal {
    child: Box<dyn Child + Send + Sync>,
    keys: Box<dyn Write + Send>,
    emulator: Arc<Mutex<vt100::Parser>>,
    _master: Box<dyn MasterPty + Send>,
}

impl Terminal {
    fn start(folder: &Path) -> Terminal {
        let pair = native_pty_system().openpty(PtySize { rows: 60, cols: WIDTH, ..PtySize::default() }).unwrap();
        let mut command = CommandBuilder::new(warpframe(&[]).get_program());
        command.cwd(folder);
        ["NO_COLOR", "WARPFRAME_MODELS", "WARPFRAME_HISTORY"].iter().for_each(|name| command.env_remove(name));
        [("TERM", "xterm-256color"), ("HOME", folder.to_str().unwrap())]
            .iter()
            .for_each(|(name, value)| command.env(name, value));
        let (child, mut output) = (pair.slave.spawn_command(command).unwrap(), pair.master.try_clone_reader().unwrap());
        let emulator = Arc::new(Mutex::new(vt100::Parser::new(60.try_into().unwrap(), WIDTH.try_into().unwrap(), 0)));
        let (shared, mut buffer) = (emulator.clone(), [0; 4096]);
        std::thread::spawn(move || {
            while let Ok(count @ 1..) = output.read(&mut buffer) {
                shared.lock().unwrap().process(&buffer[..count]);
            }
        });
        let terminal = Terminal { child, keys: pair.master.take_writer().unwrap(), emulator, _master: pair.master };
        terminal.until(|screen| screen.ends_with(PROMPT));
        terminal
    }

    fn press(&mut self, keys: &str) {
        self.keys.write_all(keys.as_bytes()).unwrap();
    }

    /// The screen, once it is as wanted.
    #[track_caller]
    fn until(&self, is_wanted: impl Fn(&str) -> bool) -> String {
        let started = Instant::now();
        loop {
            let screen = self.emulator.lock().unwrap().screen().contents().trim_end().to_owned();
            if is_wanted(&screen) {
                return screen;
            }
            assert!(started.elapsed() < Duration::from_secs(30), "the screen stays:\n{screen}");
            std::thread::sleep(Duration::from_millis(5));
        }
    }

    /// Drops what was typed, and clears the screen.
    fn reset(&mut self) {
        self.press("\x05\x15\x0c");
        self.until(|screen| screen == PROMPT);
    }

    /// The screen at the next prompt.
    #[track_caller]
    fn enter(&mut self, entry: &str) -> String {
        self.reset();
        self.press(&format!("{entry}\r"));
        self.until(|screen| screen.ends_with(&format!("\n{PROMPT}")))
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        if self.child.kill().is_ok() {
            self.child.wait().unwrap();
        }
    }
}

#[test]
fn entries_span_lines_and_come_back_tomorrow() {
    let folder = tempfile::tempdir().unwrap();
    let mut terminal = Terminal::start(folder.path());
    // The first line is changed after the last is typed.
    assert!(terminal.enter("SELECT length('a;\r') -- ;\r* 2 AS n;\x1b[A\x1b[A\x05xy").contains("│    10 │"));
    terminal.enter("SELECT 6\r* 7 AS n; -- done");
    assert!(terminal.enter("SELECT nothing;").contains("LINE 1: SELECT nothing;\n               ^^^^^^^"));
    terminal.press("\x04");
    assert!(terminal.child.wait().unwrap().success());

    let mut terminal = Terminal::start(folder.path());
    assert!(terminal.enter("\x10\x10\x1b[A\x05 + 1").contains("│    13 │"));
    terminal.press("exit\r");
    assert!(terminal.child.wait().unwrap().success());
}

#[test]
fn names_are_completed_and_keywords_coloured() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("visitors.csv"), "Monthly Spend,postcode\n1,2\n").unwrap();
    let mut terminal = Terminal::start(folder.path());
    terminal.enter("CREATE TABLE people AS SELECT 1 AS wages; TRAIN standardize INTO scaler FROM people;");
    for (typed, expected) in [
        ("SELE\t", "SELECT"),
        ("from peo\t", "from people"),
        ("SELECT wag\t", "SELECT wages"),
        ("TRAIN kme\t(n_cl\t2, init => ra\t", "TRAIN kmeans(n_clusters => 2, init => 'random'"),
        ("FROM TRANSFORM(sc\t, pe\t", "FROM TRANSFORM(scaler, people"),
        ("DROP MODEL s\t", "DROP MODEL scaler"),
        ("FROM READ_CSV('vis\t', date_\t", "FROM READ_CSV('visitors.csv', date_order =>"),
        ("FROM 'visitors.csv' WHERE Monthl\t > postc\t", "FROM 'visitors.csv' WHERE \"Monthly Spend\" > postcode"),
        ("SET warpframe.req\t", "SET warpframe.require_gpu"),
        (".he\t logi\t", ".help logistic_regression"),
    ] {
        terminal.reset();
        terminal.press(typed);
        terminal.until(|screen| screen == format!("{PROMPT} {expected}"));
    }
    terminal.reset();
    terminal.press("select x, 'a'");
    terminal.until(|screen| screen.ends_with("'a'"));
    let colours =
        [11, 18, 22].map(|column| terminal.emulator.lock().unwrap().screen().cell(0, column).unwrap().fgcolor());
    assert_eq!(colours, [vt100::Color::Idx(2), vt100::Color::Default, vt100::Color::Idx(3)]);
}

#[test]
fn tables_fit_the_terminal() {
    let folder = tempfile::tempdir().unwrap();
    let columns: Vec<String> = (0..50).map(|number| format!("value * 1000 + {number} AS c{number}")).collect();
    std::fs::write(
        folder.path().join("wide.sql"),
        format!("SELECT {} FROM range(20000) ORDER BY 1", columns.join(", ")),
    )
    .unwrap();
    let mut terminal = Terminal::start(folder.path());
    let screen = terminal.enter(".read wide.sql");
    assert!(
        screen.contains("20,000 rows (40 shown), 50 columns (6 shown)") && screen.contains("19999049 │\n└"),
        "{screen}"
    );
    assert_eq!(screen.lines().count(), 49);

    let screen = terminal.enter("SELECT repeat('漢字', 99) AS a, chr(27) || '[2J' AS b, NULL AS c FROM range(2);");
    let widths: Vec<usize> =
        screen.lines().filter(|line| line.starts_with(['│', '┌'])).map(console::measure_text_width).collect();
    assert!(widths == [usize::from(WIDTH); 5] && screen.contains("\\u{1b}[2J │ NULL"), "{screen}");
    assert!(terminal.enter("TRAIN standardize AS SELECT 1 AS x;").contains("│ converged    │ true"));
    assert!(terminal.enter(".help kmeans").contains("n_clusters => 8"));
    assert!(terminal.enter(".maxrows 2\r.timer on\rFROM range(5);").contains("5 rows (2 shown), 1 column\nTime: "));
}

#[test]
fn progress_shows_and_ctrl_c_cancels_only_the_statement() {
    let folder = tempfile::tempdir().unwrap();
    let mut terminal = Terminal::start(folder.path());
    terminal.enter("CREATE TABLE t AS SELECT sin(value) AS a, cos(value * 0.7) AS b FROM range(50000);");
    for (endless, shown) in [
        ("TRAIN kmeans(n_clusters => 99, n_init => 1000000, tol => 0) FROM t;", " of 300, loss 0."),
        ("SELECT sum(value) FROM range(1000000000000000);", "scanned "),
    ] {
        terminal.reset();
        terminal.press(&format!("{endless}\r"));
        // Until the cursor is back from the end of the line, the echo of Ctrl-C would start another.
        terminal.until(|screen| {
            screen.contains(shown) && terminal.emulator.lock().unwrap().screen().cursor_position().1 == 0
        });
        terminal.press("\x03");
        let screen = terminal.until(|screen| screen.ends_with(PROMPT));
        assert!(screen.contains("the statement was cancelled") && !screen.contains(shown), "{screen}");
    }
    while !terminal.enter(".format json\rSHOW DEVICES;").contains("\"memory_used\":0,") {}
    assert!(terminal.enter("SELECT count(*) AS n FROM t; SHOW MODELS;").contains("{\"n\":50000}\nwarpframe>"));
}

#[test]
fn plots_go_to_the_terminal_and_to_files() {
    let folder = tempfile::tempdir().unwrap();
    let query = "SELECT value AS x, value * value AS y, ['<b>&', 'c'][value % 2 + 1] AS g, DATE '2024-01-01' + value::INT AS day FROM range(40);";
    let plot = |arguments: &str| {
        let mut command = warpframe(&["--format", "csv", "-c", &format!("{query}\n.plot {arguments}")]);
        command.current_dir(&folder);
        command
    };
    let drawn = stdout(&mut plot("line day y"));
    let lines: Vec<&str> = drawn.split_once("y against day\n").unwrap().1.lines().collect();
    let reach = |line: &str| line.chars().count();
    assert!(reach(lines[1]) > 70 && reach(lines[lines.len() - 5]) < 40 && drawn.contains("2024-01-"), "{drawn}");
    assert!(stdout(&mut plot("histogram y by g")).ends_with("● <b>&  ● c\n"));

    stdout(&mut plot("scatter x y by g to 'my plot.svg'"));
    let picture = std::fs::read_to_string(folder.path().join("my plot.svg")).unwrap();
    assert_eq!([picture.matches("#F28E2B").count(), picture.matches("&lt;b&gt;&amp;").count()], [20 + 1, 1]);
    stdout(&mut plot("histogram x bins 5 p.png"));
    assert!(std::fs::read(folder.path().join("p.png")).unwrap().starts_with(b"\x89PNG"));
    for (arguments, cause) in [
        ("scatter x why", "there is no column \"why\""),
        ("line x g", "needs numbers"),
        ("pie", "write it as"),
        ("line to no/p.svg", "cannot write no/p.svg"),
    ] {
        let (status, _, error) = outcome(&mut plot(arguments));
        assert!(status == Some(1) && error.contains(cause), "{error}");
    }
    for values in
        ["(1, 1)", "(1.7e18, 0), (1.7e18 + 256, 0)", "(-1e300, 1e-300), (1e300, 2e-300), ('inf'::DOUBLE, NULL)"]
    {
        stdout(&mut warpframe(&["-c", &format!("VALUES {values};\n.plot scatter\n.plot line\n.plot histogram")]));
    }
}
