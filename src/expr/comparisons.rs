//! Finds the string literals that an expression compares with its references.

use cel::IdedExpr;
use cel::common::ast::operators::{EQUALS, IN, NOT_EQUALS};
use cel::common::ast::{CallExpr, Expr, LiteralValue};

/// A comparison of a name with a string literal.
pub(crate) struct Comparison<'a, T> {
    pub operand: T,
    pub literal: &'a str,
    /// The literal is tested as a key of the operand, as in `"a" in x`, instead of for equality.
    pub is_key_test: bool,
}

/// Appends the comparisons in a rewritten tree, whose depth is limited. Their operands are names.
pub(super) fn collect_comparisons<'a>(
    node: &'a IdedExpr,
    found: &mut Vec<Comparison<'a, &'a str>>,
) {
    match &node.expr {
        Expr::Call(call) => {
            collect_from_call(call, found);
            let operands = call.target.as_deref().into_iter().chain(&call.args);
            operands.for_each(|operand| collect_comparisons(operand, found));
        }
        Expr::Comprehension(comprehension) => collect_comparisons(&comprehension.loop_step, found),
        _ => {}
    }
}

fn collect_from_call<'a>(call: &'a CallExpr, found: &mut Vec<Comparison<'a, &'a str>>) {
    let [left, right] = &call.args[..] else {
        return;
    };
    let mut add = |operand: &'a str, literal: &'a Expr, is_key_test| {
        if let Expr::Literal(LiteralValue::String(literal)) = literal {
            found.push(Comparison {
                operand,
                literal,
                is_key_test,
            });
        }
    };
    match (call.func_name.as_str(), &left.expr, &right.expr) {
        (EQUALS | NOT_EQUALS, Expr::Ident(name), other)
        | (EQUALS | NOT_EQUALS, other, Expr::Ident(name)) => add(name, other, false),
        (IN, Expr::Ident(name), Expr::List(list)) => {
            (list.elements.iter()).for_each(|element| add(name, &element.expr, false));
        }
        (IN, key, Expr::Ident(name)) => add(name, key, true),
        _ => {}
    }
}
