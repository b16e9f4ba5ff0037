//! Measures a statement from its tokens, before anything recurses over it. The parser limits
//! parentheses, but it reads `a + b + ...` in a loop, and builds a tree as deep as the chain is long.

use datafusion::common::{Result, plan_err};
use datafusion::sql::sqlparser::keywords::Keyword::*;
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan};

use super::keyword;

pub const MOST_SCRIPT_BYTES: usize = 64 << 20;
/// DataFusion's planning takes time in the square of this.
const MOST_OPERATORS: usize = 4_000;
const MOST_RELATIONS: usize = 1_000;
/// A thread's usual stack holds a tree of this depth.
const SHALLOW: Depth = Depth { operators: 64, relations: 16 };

/// How many operators, and how many joins, set operations, CTEs and pipe steps, can lie on one path.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Depth {
    operators: usize,
    relations: usize,
}

/// The inside of one pair of brackets.
#[derive(Default)]
struct Level {
    /// Of the items before the present one.
    deepest: usize,
    /// The present item's own operators, and those of its deepest brackets.
    chain: usize,
    inner: usize,
    relations: usize,
    inner_relations: usize,
    commas_join: bool,
}

impl Level {
    fn end_item(&mut self) {
        self.deepest = self.deepest.max(std::mem::take(&mut self.chain) + std::mem::take(&mut self.inner));
    }

    fn close(mut self, outer: &mut Level) {
        self.end_item();
        outer.inner = outer.inner.max(self.deepest + 1);
        outer.inner_relations = outer.inner_relations.max(self.relations + self.inner_relations);
    }
}

impl Depth {
    pub fn of(tokens: &[TokenWithSpan]) -> Depth {
        let (mut level, mut outer) = (Level::default(), Vec::new());
        for token in tokens {
            match (&token.token, keyword(token)) {
                (Token::LParen | Token::LBracket | Token::LBrace, _) => {
                    level.chain += usize::from(token.token == Token::LBracket);
                    outer.push(std::mem::take(&mut level));
                }
                (Token::RParen | Token::RBracket | Token::RBrace, _) | (_, END) => {
                    if let Some(enclosing) = outer.pop() {
                        std::mem::replace(&mut level, enclosing).close(&mut level);
                    }
                }
                (Token::Comma, _) => {
                    level.relations += usize::from(level.commas_join);
                    level.end_item();
                }
                (Token::VerticalBarRightAngleBracket, _) | (_, JOIN | UNION | INTERSECT | EXCEPT) => {
                    (level.relations, level.commas_join) = (level.relations + 1, keyword(token) == JOIN);
                    level.end_item();
                }
                (_, FROM | WITH) => level.commas_join = true,
                (_, SELECT | WHERE | GROUP | ORDER | VALUES) => level.commas_join = false,
                // Each branch of a CASE stands by itself, but the CASE may be one term of a chain.
                (_, CASE) => outer.push(std::mem::take(&mut level)),
                (_, WHEN) => level.end_item(),

                (
                    _,
                    AND | OR | XOR | IS | IN | LIKE | ILIKE | RLIKE | REGEXP | SIMILAR | BETWEEN | AT | COLLATE | DIV
                    | NOTNULL | OPERATOR | MEMBER | OVERLAPS,
                ) => level.chain += 1,
                (Token::Word(_) | Token::Number(..) | Token::SingleQuotedString(_), _) => {}
                _ => level.chain += 1,
            }
        }
        let mut whole = Level::default();
        outer
            .into_iter()
            .rev()
            .fold(level, |inner, mut outer| {
                inner.close(&mut outer);
                outer
            })
            .close(&mut whole);
        Depth { operators: whole.inner - 1, relations: whole.inner_relations }
    }

    pub fn is_shallow(self) -> bool {
        self.operators <= SHALLOW.operators && self.relations <= SHALLOW.relations
    }

    pub fn check(self) -> Result<()> {
        match self {
            Depth { operators, .. } if operators > MOST_OPERATORS => {
                plan_err!("an expression chains {operators} operators, and the limit is {MOST_OPERATORS}")
            }
            Depth { relations, .. } if relations > MOST_RELATIONS => {
                plan_err!(
                    "a query chains {relations} joins, set operations, CTEs or pipe steps, and the limit is {MOST_RELATIONS}"
                )
            }
            _ => Ok(()),
        }
    }
}
