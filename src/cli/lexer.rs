//! SQL's tokens as parts of the text, for text that may be only half typed.

use datafusion::sql::sqlparser::dialect::GenericDialect;
use datafusion::sql::sqlparser::tokenizer::{Token, Tokenizer, Whitespace};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Word,
    QuotedWord,
    Text,
    Number,
    Comment,
    Space,
    Symbol,
    /// The rest of the text, from a quote or a comment that is not closed.
    Unclosed,
}

/// The parts make up the whole text.
pub fn lex(text: &str) -> Vec<(Kind, &str)> {
    let (mut tokens, mut parts, mut rest) = (Vec::new(), Vec::new(), text);
    let is_whole = Tokenizer::new(&GenericDialect, text).tokenize_with_location_into_buf(&mut tokens).is_ok();
    let mut here = (1, 1);
    for token in tokens {
        let end = rest.char_indices().find_map(|(at, c)| {
            let is_past = here >= (token.span.end.line, token.span.end.column);
            if !is_past {
                here = if c == '\n' { (here.0 + 1, 1) } else { (here.0, here.1 + 1) };
            }
            is_past.then_some(at)
        });
        let kind = match token.token {
            Token::Word(word) if word.quote_style.is_none() => Kind::Word,
            Token::Word(_) => Kind::QuotedWord,
            Token::SingleQuotedString(_) | Token::EscapedStringLiteral(_) | Token::DollarQuotedString(_) => Kind::Text,
            Token::Number(..) => Kind::Number,
            Token::Whitespace(Whitespace::SingleLineComment { .. } | Whitespace::MultiLineComment(_)) => Kind::Comment,
            Token::Whitespace(_) => Kind::Space,
            _ => Kind::Symbol,
        };
        let part;
        (part, rest) = rest.split_at(end.unwrap_or(rest.len()));
        parts.push((kind, part));
    }
    parts.extend((!is_whole).then_some((Kind::Unclosed, rest)));
    parts
}

pub fn significant(text: &str) -> Vec<(Kind, &str)> {
    lex(text).into_iter().filter(|(kind, _)| !matches!(kind, Kind::Space | Kind::Comment)).collect()
}

/// Whether the text has no statement that is yet to end.
pub fn is_complete(text: &str) -> bool {
    significant(text).last().is_none_or(|&last| last == (Kind::Symbol, ";"))
}

/// The SQL before the first dot command, that command's line if there is one, and what follows it.
pub fn split_at_command(script: &str) -> (&str, &str, &str) {
    let mut start = 0;
    for line in script.split('\n') {
        let is_dotted = line.trim_start().strip_prefix('.').is_some_and(|name| name.starts_with(char::is_alphabetic));
        if is_dotted && is_complete(&script[..start]) {
            return (&script[..start], line.trim(), &script[start + line.len()..]);
        }
        start += line.len() + 1;
    }
    (script, "", "")
}
