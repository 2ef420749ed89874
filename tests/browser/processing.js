// Sets up computed points, alarms, aggregation and a split through the page.
// tests/gateway/page.rs starts the gateway and the meter.

import assert from "node:assert/strict";
import { runInBrowser } from "./browser.js";

const { LOGIN_LINK, MARKUP } = process.env;

const getRow = (page, text) => page.getByRole("row").filter({ hasText: text });

async function addComputedPoint(user) {
  const { page, getField, clickLink, clickButton, waitForText, waitForHeading, checkLayout } = user;
  await page.goto(LOGIN_LINK);
  await user.openScreen("Inputs");
  await clickLink("Add input");
  await clickLink("Computed");
  await getField("Name").fill("calc");
  await clickButton("Save");
  await waitForHeading("No devices yet");
  await clickButton("Add device");
  await getField("Interval").fill("200ms");
  await clickButton("Save");
  await waitForHeading("No points yet");

  await clickButton("Add point");
  await getField("Name").fill("total");
  await getField("Units").fill("kW");
  await clickButton("Add to Sources");
  await clickButton("Choose");
  await getRow(page, "meter/limit").getByText("100").waitFor();
  await checkLayout("point-picker");
  await clickButton("Select bus/meter/limit");
  await getRow(page, "bus/meter/limit").getByText("100").waitFor();
  await clickButton("Add to Sources");
  await getField("Point").last().fill("bus/meter/absent");
  await getField("Variable").last().fill("a");
  await clickButton("Save");
  await waitForText("is already in this list");
  await getField("Variable").last().fill("b");
  await getField("Expression").fill("a + b");
  await page.locator("output").getByText("A source is bad").waitFor();
  await clickButton("Save");
  await user.waitForDialogClose();
  await getRow(page, "total").getByText("A source is bad").last().waitFor();

  await clickButton("Edit total");
  await getField("Point").last().fill("bus/meter/limit");
  await page.locator("output").getByText("200 kW").waitFor();
  await checkLayout("computed-point");
  await clickButton("Save");
  await user.waitForDialogClose();
  await getRow(page, "a + b").getByText("200 kW").waitFor();
  await checkLayout("computed-points");
}

async function manageAlarm(user) {
  const {
    page,
    getField,
    openScreen,
    clickLink,
    clickButton,
    waitForText,
    waitForHeading,
    checkLayout,
  } = user;
  await openScreen("Alarms");
  await waitForHeading("No alarms yet");
  await clickLink("Add alarm");
  await getField("Name").fill("overload");
  await waitForHeading("Choose a point");
  await clickButton("Choose");
  await getField("Input").selectOption("rack");
  await waitForText("1–20 of 60");
  await getField("Device").selectOption("slot7");
  await getRow(page, "slot0/").waitFor({ state: "detached" });
  await clickButton("Select rack/+/load");
  await waitForText("Matches 60 points");
  await user.expectStatus(422, async () => {
    await getField("Raise when").fill("value >");
    await getField("Raise when").and(page.locator("[aria-invalid]")).waitFor();
  });
  await getField("Raise when").fill("value > 80");
  await getField("Severity").selectOption("critical");
  await getField("Message").fill(MARKUP);
  await getRow(page, "rack/slot7/load").getByText("Raises").waitFor();
  await checkLayout("alarm");
  await clickButton("Save");

  await waitForText("60 active");
  await waitForText("1–50 of 60");
  await checkLayout("alarms");
  await clickButton("Next");
  await waitForText("51–60 of 60");
  await getField("Search points").fill("slot7/");
  await waitForText("1–1 of 1");
  await getRow(page, "rack/slot7/load").getByText("Active").waitFor();

  await openScreen("Overview");
  await getRow(page, MARKUP).first().getByText("Critical").waitFor();
  await checkLayout("overview-alarms");
  await clickLink("View all 60");
  await waitForText("1–50 of 60");
  await page.getByRole("switch", { name: "overload is on" }).click();
  await waitForHeading("No matching points");
  await clickLink("Edit");
  await waitForHeading("overload");
  await clickButton("Remove");
  await waitForHeading("Remove overload?");
  await clickButton("Remove");
  await waitForHeading("No alarms yet");
}

/** Opens the form of a new route from `source` to the output `cloud`. */
async function openRouteForm({ openScreen, clickLink, getField }, name, source) {
  await openScreen("Routes");
  await clickLink("Add route");
  await getField("Name").fill(name);
  await getField(source).first().check();
}

async function addAggregateRoute(user) {
  const { page, getField, clickButton, waitForText } = user;
  await openRouteForm(user, "summary", "calc");
  await user.expectStatus(422, async () => {
    await getField("Aggregate").check();
    await getField("Window").and(page.locator("[aria-invalid]")).waitFor();
    await getField("Window").fill("1m");
    await clickButton("Add to Functions by point");
    await getField("Point").fill("total");
    await page.locator(".map-entry").getByLabel("last").check();
    await waitForText('"total_last":200');
  });
  await waitForText("Added to a window");
  await user.checkLayout("route-aggregate");
  await clickButton("Save");
  await user.waitForHeading("Overview");
}

async function addSplitRoute(user) {
  const { page, getField, clickButton, waitForText } = user;
  await openRouteForm(user, "each", "local");
  await page.getByText("Test with a custom event").click();
  await getField("Event subject").fill("probe");
  await getField("Event payload").fill("00ff10");
  await getField("Payload encoding").selectOption("hex");
  await page.locator(".stage").filter({ hasText: "To cloud" }).getByText("00 ff 10").waitFor();

  await getField("Payload encoding").selectOption("text");
  await getField("Event payload").fill('{"readings": [{"id": "a"}, {"id": "b"}]}');
  await getField("Split").fill("msg.data.readings");
  await getField("Topic").fill("site/{{ .msg.data.id }}");
  await getField("Priority").selectOption("high");
  await getField("Retain").check();
  for (const topic of ["site/a", "site/b"])
    await page.locator(".stage").filter({ hasText: topic }).getByText("Retained").waitFor();
  await waitForText("2 messages");
  await waitForText("High priority");
  await user.checkLayout("route-split");
  await clickButton("Save");
  await user.waitForHeading("Overview");
}

async function previewChainedRoute(user) {
  const { page, getField, waitForText } = user;
  await user.clickLink(/^summary/);
  assert.ok(await page.locator(".map-entry").getByLabel("last").isChecked());
  await openRouteForm(user, "chained", "summary");
  await getField("Payload").fill("{{ .msg.data.values.total_last }} kW");
  await page
    .locator(".stage")
    .filter({ hasText: "To cloud" })
    .getByText("200 kW")
    .first()
    .waitFor();
  await getField("cloud").uncheck();
  await waitForText("Only chained routes receive it");
}

await runInBrowser(async (user) => {
  for (const step of [
    addComputedPoint,
    manageAlarm,
    addAggregateRoute,
    addSplitRoute,
    previewChainedRoute,
  ]) {
    console.log(step.name);
    await step(user);
  }
});
