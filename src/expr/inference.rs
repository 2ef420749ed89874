//! Static properties of the result of a rewritten expression tree.

use cel::IdedExpr;
use cel::common::ast::operators::{CONDITIONAL, INDEX, NEGATE, OPT_INDEX};
use cel::common::ast::{EntryExpr, Expr, LiteralValue};

use super::arithmetic::OPERATOR_REPLACEMENTS;
use super::binary::NumberFormat;
use super::binary_functions::is_binary_function;

/// Standard functions that never return a boolean, and whose result has a fixed type.
const TYPED_FUNCTIONS: &str = "size int uint string bytes type @timestamp duration lowerAscii \
    upperAscii trim @replace @split join substring charAt indexOf lastIndexOf format";

fn is_typed_function(name: &str) -> bool {
    TYPED_FUNCTIONS.split(' ').any(|known| known == name)
}

/// Returns false if a rewritten tree is statically known not to yield a boolean.
/// `is_boolean_variable` decides the same for a name.
pub(super) fn may_be_boolean(node: &IdedExpr, is_boolean_variable: &dyn Fn(&str) -> bool) -> bool {
    match &node.expr {
        Expr::Literal(literal) => matches!(literal, LiteralValue::Boolean(_)),
        Expr::List(_) | Expr::Map(_) => false,
        Expr::Ident(name) => is_boolean_variable(name),
        Expr::Comprehension(comprehension) => {
            !matches!(comprehension.accu_init.expr, Expr::List(_))
        }
        Expr::Call(call) => match call.func_name.as_str() {
            CONDITIONAL => call.args[1..]
                .iter()
                .all(|branch| may_be_boolean(branch, is_boolean_variable)),
            NEGATE | "double" => false,
            name => {
                let is_operator =
                    |(_, typed, json): &(_, &str, &str)| [*typed, *json].contains(&name);
                !(OPERATOR_REPLACEMENTS.iter().any(is_operator)
                    || is_typed_function(name)
                    || is_binary_function(name))
            }
        },
        _ => true,
    }
}

/// Whether the result is computed from the numbers of a payload, with no conversion such as `int`
/// in between. `is_json_variable` decides the same for a name.
pub(super) fn has_json_numbers(node: &IdedExpr, is_json_variable: &dyn Fn(&str) -> bool) -> bool {
    let check_node = |node: &IdedExpr| has_json_numbers(node, is_json_variable);
    match &node.expr {
        Expr::Ident(name) => is_json_variable(name),
        Expr::Select(select) => check_node(&select.operand),
        Expr::List(list) => list.elements.iter().any(check_node),
        Expr::Map(map) => map.entries.iter().any(|entry| match &entry.expr {
            EntryExpr::MapEntry(entry) => check_node(&entry.value),
            EntryExpr::StructField(_) => false,
        }),
        Expr::Comprehension(comprehension) => {
            check_node(&comprehension.iter_range) || check_node(&comprehension.loop_step)
        }
        Expr::Call(call) => match call.func_name.as_str() {
            CONDITIONAL => call.args[1..].iter().any(check_node),
            INDEX | OPT_INDEX => check_node(&call.args[0]),
            name if NumberFormat::from_name(name).is_some() => true,
            name => {
                let mut operands = call.target.as_deref().into_iter().chain(&call.args);
                !is_typed_function(name) && operands.any(check_node)
            }
        },
        Expr::Literal(_) | Expr::Struct(_) | Expr::Unspecified => false,
    }
}
