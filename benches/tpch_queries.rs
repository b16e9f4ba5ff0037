//! TPC-H's 22 queries, from the templates of the `tpchgen` crate and the specification's validation parameters.

const PARAMETERS: [&str; 22] = [
    "90",
    "15,BRASS,EUROPE",
    "BUILDING,1995-03-15",
    "1993-07-01",
    "ASIA,1994-01-01",
    "1994-01-01,0.06,24",
    "FRANCE,GERMANY",
    "BRAZIL,AMERICA,ECONOMY ANODIZED STEEL",
    "green",
    "1993-10-01",
    "GERMANY,",
    "MAIL,SHIP,1994-01-01",
    "special,requests",
    "1995-09-01",
    "1996-01-01",
    "Brand#45,MEDIUM POLISHED,49,14,23,45,19,3,36,9",
    "Brand#23,MED BOX",
    "300",
    "Brand#12,Brand#23,Brand#34,1,10,20",
    "forest,1994-01-01,CANADA",
    "SAUDI ARABIA",
    "13,31,23,29,30,18,17",
];
/// The queries that return only their first rows, and how many.
const LIMITS: [(usize, usize); 5] = [(2, 100), (3, 10), (10, 20), (18, 100), (21, 100)];

pub fn queries(scale: f64) -> Vec<String> {
    let query = |(number, parameters): (usize, &str)| {
        let mut text = tpchgen::q_and_a::queries::query(number as i32).unwrap_or_default().replace(" day (3)", " day");
        let fraction = (0.0001 / scale).to_string();
        for (at, value) in Vec::from_iter(parameters.split(',')).into_iter().enumerate().rev() {
            text = text.replace(&format!(":{}", at + 1), if value.is_empty() { &fraction } else { value });
        }
        // Query 6 means these as decimals, and in floats 0.06 + 0.01 is below 0.07.
        text = text.replace("0.06 - 0.01", "0.05").replace("0.06 + 0.01", "0.07").replace(":s", "");
        let mut statements = text.split(';').map(str::trim);
        let first = statements.next().unwrap_or_default();
        let query = match first.strip_prefix("create view ").and_then(|view| view.split_once(" as")) {
            Some((name, body)) => format!("with {name} as ({body}) {}", statements.next().unwrap_or_default()),
            None => first.to_owned(),
        };
        LIMITS.iter().find(|limit| limit.0 == number).map_or(query.clone(), |(_, rows)| format!("{query} limit {rows}"))
    };
    (1..).zip(PARAMETERS).map(query).collect()
}
