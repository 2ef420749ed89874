//! Compiles a route's conditions and templates, and reports their errors at their config paths.

use crate::expr::{Datum, Expression, Reference};
use crate::model::{ConfigIssues, ConfigPath};
use crate::route::context::{self, VARIABLES};
use crate::route::error::RouteConfigError;
use crate::route::template::{EscapeContext, Template};
use crate::route::{Topology, headers};

/// Compiles a condition on `msg` and `gateway`.
pub(crate) fn compile_condition(source: &str) -> Result<Expression, RouteConfigError> {
    let condition = compile_expression(source, RouteConfigError::TemplateAsCondition)?;
    match condition.may_be_boolean(context::may_be_boolean) {
        true => Ok(condition),
        false => Err(RouteConfigError::ConditionNotBoolean),
    }
}

/// Returns `template_error` if `source` is a template.
fn compile_expression(
    source: &str,
    template_error: RouteConfigError,
) -> Result<Expression, RouteConfigError> {
    if source.trim_start().starts_with("{{") {
        return Err(template_error);
    }
    let expression = Expression::compile(source, &VARIABLES)?;
    let references = expression.references();
    references.iter().try_for_each(context::check_reference)?;
    Ok(expression)
}

/// Compiles the parts of a rule, and collects their references.
pub(super) struct RuleCompiler<'a> {
    pub(super) topology: &'a Topology,
    pub(super) issues: &'a mut ConfigIssues,
    pub(super) references: Vec<Reference>,
}

impl RuleCompiler<'_> {
    pub(super) fn compile_condition(
        &mut self,
        key: ConfigPath,
        source: &str,
    ) -> Option<Expression> {
        let condition = self
            .issues
            .ok_or_record(key.clone(), compile_condition(source))?;
        self.record_references(&key, condition.references());
        Some(condition)
    }

    pub(super) fn compile_list(&mut self, key: ConfigPath, source: &str) -> Option<Expression> {
        let compiled = compile_expression(source, RouteConfigError::TemplateAsList);
        let list = self.issues.ok_or_record(key.clone(), compiled)?;
        self.record_references(&key, list.references());
        Some(list)
    }

    pub(super) fn compile_header(
        &mut self,
        key: ConfigPath,
        name: &str,
        source: &String,
    ) -> Option<(String, Template)> {
        self.issues
            .ok_or_record(key.join(name), headers::check_name(name))?;
        let template =
            self.compile_template(key.join(name), Some(source), EscapeContext::Header)?;
        Some((name.to_owned(), template))
    }

    pub(super) fn compile_template(
        &mut self,
        key: ConfigPath,
        source: Option<&String>,
        escape_context: EscapeContext,
    ) -> Option<Template> {
        let template = self
            .issues
            .ok_or_record(key.clone(), Template::compile(source?, escape_context))?;
        for reference in template.references() {
            self.issues
                .ok_or_record(key.clone(), context::check_reference(reference));
        }
        self.record_references(&key, template.references());
        Some(template)
    }

    pub(super) fn record_references(&mut self, key: &ConfigPath, references: &[Reference]) {
        for reference in references {
            let is_guard =
                |other: &Reference| other.is_presence_test && other.path == reference.path;
            if let [root, fields @ ..] = &reference.path[..]
                && root == "gateway"
                && fields.first().is_some_and(|first| first == "vars")
                && Datum::from_field(&self.topology.gateway, fields).is_none()
                && !references.iter().any(is_guard)
            {
                let message = format!("`{reference}` is not set; add it under `[gateway.vars]`");
                self.issues.add_warning(key.clone(), message);
            }
        }
        self.references.extend_from_slice(references);
    }
}
