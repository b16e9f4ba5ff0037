//! Mends what the parser cannot read, before it sees the tokens.

use datafusion::sql::sqlparser::keywords::Keyword::{self, *};
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan};

use super::{keyword, select_all_from};

fn is_set_operator(word: Keyword) -> bool {
    matches!(word, UNION | INTERSECT | EXCEPT)
}

/// The parser takes every word up to the next `|>` as a column to DROP, closing parentheses or not.
/// A step that changes nothing ends the list.
pub(super) fn end_drop_lists(mut tokens: Vec<TokenWithSpan>) -> Vec<TokenWithSpan> {
    const PIPE: Token = Token::VerticalBarRightAngleBracket;
    for at in (1..tokens.len()).rev() {
        if tokens[at - 1].token == PIPE && keyword(&tokens[at]) == DROP {
            let end = (at + 2..tokens.len()).step_by(2).find(|&after| tokens[after].token != Token::Comma);
            if let Some(end) = end.filter(|&end| tokens[end].token != PIPE) {
                tokens.splice(
                    end..end,
                    [TokenWithSpan::wrap(PIPE)].into_iter().chain(select_all_from().into_iter().take(2)),
                );
            }
        }
    }
    tokens
}

/// Supplies the `SELECT *` that a query starting with FROM leaves out.
pub(super) fn supply_select(tokens: Vec<TokenWithSpan>) -> Vec<TokenWithSpan> {
    let word = |at: usize| tokens.get(at).map_or(NoKeyword, keyword);
    // For each open parenthesis: whether a query may start here, so that FROM would be its first word.
    let mut awaiting = vec![matches!(word(0), FROM | WITH | INSERT | CREATE | EXPLAIN | DESCRIBE | DESC | PREPARE)];
    let mut supplied = Vec::with_capacity(tokens.len() + 8);
    for (at, token) in tokens.iter().enumerate() {
        let last = awaiting.len() - 1;
        match (&token.token, word(at)) {
            (Token::LParen, _) => {
                let is_trim = at > 0 && word(at - 1) == TRIM;
                awaiting.push(matches!(word(at + 1), FROM | WITH) && !is_trim);
            }
            (Token::RParen, _) if last > 0 => drop(awaiting.pop()),
            (_, FROM) if std::mem::take(&mut awaiting[last]) && !has_own_select(&tokens[at..]) => {
                supplied.extend(select_all_from().into_iter().take(2));
            }
            (_, SELECT | VALUES | DELETE | UPDATE | SHOW | COPY) => awaiting[last] = false,
            // `* EXCEPT (a) FROM t` is no set operation.
            (_, operator) if is_set_operator(operator) => {
                let next = (at + 1..).find(|&at| !matches!(word(at), ALL | DISTINCT | BY | NAME));
                awaiting[last] = next.is_some_and(|at| word(at) == FROM);
            }
            _ => {}
        }
        supplied.push(token.clone());
    }
    supplied
}

/// Whether this is the form `FROM t SELECT a`, which the parser reads as it is.
fn has_own_select(from: &[TokenWithSpan]) -> bool {
    let mut depth = 0;
    for token in from {
        match token.token {
            Token::LParen => depth += 1,
            Token::RParen if depth > 0 => depth -= 1,
            _ if depth > 0 => {}
            Token::RParen | Token::VerticalBarRightAngleBracket => return false,
            _ if is_set_operator(keyword(token)) => return false,
            _ if keyword(token) == SELECT => return true,
            _ => {}
        }
    }
    false
}

/// `COPY 'a.csv' TO` reads the file, which only a query can.
pub(super) fn copy_from_path(mut tokens: Vec<TokenWithSpan>) -> Vec<TokenWithSpan> {
    if let [copy, TokenWithSpan { token: Token::SingleQuotedString(_), .. }, ..] = &tokens[..]
        && keyword(copy) == COPY
    {
        tokens.insert(2, TokenWithSpan::wrap(Token::RParen));
        tokens.splice(1..1, [TokenWithSpan::wrap(Token::LParen)].into_iter().chain(select_all_from()));
    }
    tokens
}
