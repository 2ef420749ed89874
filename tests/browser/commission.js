// Commissions an unconfigured gateway through the page. tests/gateway/page.rs starts the servers.

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { runInBrowser } from "./browser.js";

const { LOGIN_LINK, TOKEN, METER_URL, BROKER_URL, MARKUP, PASSWORD } = process.env;
const REGISTER_MAP = `Name;Register;Type;Scale;Units\nfrequency;40007;u16;0,01;Hz\n${MARKUP};40008;i16;0,1;°C\n`;

const getRow = (page, text) => page.getByRole("row").filter({ hasText: text });

async function addModbusInput({
  page,
  getField,
  clickLink,
  clickButton,
  waitForText,
  waitForHeading,
  expectStatus,
  checkLayout,
}) {
  await page.goto(LOGIN_LINK);
  await waitForHeading("Get data flowing in three steps");
  assert.doesNotMatch(page.url(), /ticket/);
  await checkLayout("blank");
  await clickLink("Add an input");
  await waitForText("Choose a type");
  await checkLayout("kinds");
  await clickLink("Modbus");
  await getField("Name").fill("bus");
  await expectStatus(422, async () => {
    await clickButton("Save");
    await getField("Address").and(page.locator("[aria-invalid]:focus")).waitFor();
  });
  await checkLayout("form-error");
  await page.keyboard.type(METER_URL);
  await clickButton("Test connection");
  await waitForText("The connection works");
  await getField("Address").press("Enter");
  await waitForHeading("No devices yet");
  await clickButton("Add device");
  await waitForHeading("Add device");
  await getField("Profile").selectOption("huawei-sun2000");
  assert.equal(await getField("Interval").getAttribute("placeholder"), "10s");
  await getField("Profile").selectOption({ index: 0 });
  assert.equal(await getField("Interval").getAttribute("placeholder"), "1s");
  await getField("Interval").fill("200ms");
  await checkLayout("device");
  // With one-based addresses, imported and explored points must be renumbered.
  await page.getByText("More settings").click();
  await getField("One based").selectOption("yes");
  await clickButton("Save");
  await waitForHeading("No points yet");
  await checkLayout("no-points");
}

async function addPoints({
  page,
  getField,
  clickLink,
  clickButton,
  waitForText,
  waitForHeading,
  waitForDialogClose,
  expectStatus,
  checkLayout,
}) {
  await clickButton("Add point");
  await getField("Name").fill("limit");
  await getField("Address").fill("13");
  await getField("Allow writes").check();
  await getField("Min").fill("0");
  await getField("Max").fill("100");
  await checkLayout("point");
  await clickButton("Save");
  await waitForDialogClose();

  // A concurrent change to another entry does not block a save.
  await clickButton("Edit limit");
  await getField("Max").waitFor();
  await waitForText("counts addresses from 1");
  const response = await page.request.put(new URL("api/v1/profiles/other", page.url()).href, {
    data: { config: { description: "Added meanwhile" } },
  });
  assert.ok(response.ok(), await response.text());
  await expectStatus(412, async () => {
    await clickButton("Save");
    await waitForDialogClose();
  });

  await clickButton("Import");
  await expectStatus(422, async () => {
    await getField("Register map").setInputFiles({
      name: "map.csv",
      mimeType: "text/csv",
      buffer: Buffer.from(REGISTER_MAP),
    });
    await waitForText("is ambiguous");
  });
  await checkLayout("import-question");
  await getField("Address convention").selectOption("modicon");
  await waitForHeading("2 points found");
  await checkLayout("import");
  await clickButton("Import");
  await waitForDialogClose();
  await getRow(page, MARKUP).getByText("Good").waitFor();

  await clickLink("Register explorer");
  await getField("First address").fill("8");
  await getField("Count").fill("5");
  await getField("Value to find").fill("100");
  await clickButton("Read");
  await waitForHeading("Matching registers");
  await checkLayout("explorer");
  await getRow(page, /^12u16/)
    .getByRole("button")
    .first()
    .click();
  await getField("Name").fill("found");
  await clickButton("Save");
  await getRow(page, "found").getByRole("cell", { name: "100", exact: true }).waitFor();
}

async function writeAndSearch({
  page,
  getField,
  clickButton,
  waitForHeading,
  waitForDialogClose,
  checkLayout,
}) {
  await clickButton("Write limit");
  await getField("New value").fill("42");
  await clickButton("Continue");
  await waitForHeading("Write to the device?");
  await checkLayout("write");
  await clickButton("Write");
  await waitForDialogClose();
  await getRow(page, "found").getByRole("cell", { name: "42", exact: true }).waitFor();
  await checkLayout("points");

  await getField("Search points").fill("fre");
  await getRow(page, "found").waitFor({ state: "detached" });
  const edit = page.getByRole("button", { name: "Edit frequency" });
  await edit.focus();
  for (let update = 0; update < 2; update++) await page.waitForResponse(/values/);
  assert.ok(
    await edit.evaluate((element) => element === document.activeElement),
    "a live update removed the focus",
  );
  assert.equal(await getField("Search points").inputValue(), "fre");
  assert.match(await downloadFile(page, "Export"), /frequency/);
}

async function downloadFile(page, label) {
  const [file] = await Promise.all([
    page.waitForEvent("download"),
    page.getByRole("link", { name: label }).first().click(),
  ]);
  return readFileSync(await file.path(), "utf8");
}

async function addOutputAndRoute({
  page,
  getField,
  clickLink,
  clickButton,
  waitForText,
  waitForHeading,
  expectStatus,
  checkLayout,
}) {
  await clickLink("Add an output");
  await clickLink("MQTT broker");
  await getField("Name").fill("cloud");
  await getField("Address").fill(BROKER_URL);
  await getField("Username").fill("site");
  await getField("Password").fill(PASSWORD);
  await clickButton("Test connection");
  await waitForText("The connection works");
  await checkLayout("output");
  await clickButton("Save");

  await waitForHeading("Add route");
  await getField("Name").fill("readings");
  await getField("gateway.alarms").waitFor();
  await expectStatus(422, async () => {
    await getField("Condition").fill("msg.data.values.limit >");
    await getField("Condition").and(page.locator("[aria-invalid]")).waitFor();
  });
  await getField("Condition").fill("");
  await getField("Match").fill("bus/+");
  await getField("Topic").fill("site/{{ .msg.data.device }}");
  await waitForText("site/meter");
  await checkLayout("route");
  await clickButton("Save");
  await waitForHeading("Overview");
  await waitForText(/[1-9]\d* sent/);
}

/** Saving a form must preserve the secrets and point lists that it does not show. */
async function saveFormsAgain({
  page,
  openScreen,
  getField,
  clickLink,
  clickButton,
  waitForHeading,
  waitForDialogClose,
  expectStatus,
  checkLayout,
}) {
  await clickLink(/^cloud/);
  assert.notEqual(await getField("Password").inputValue(), PASSWORD);
  await page.getByText("Connection and security").click();
  await getField("Keep alive").fill("20s");
  await expectStatus(401, async () => {
    await page.context().clearCookies();
    await getField("Access token").fill(TOKEN);
    await clickButton("Log in");
    await waitForDialogClose();
  });
  assert.equal(
    await getField("Keep alive").inputValue(),
    "20s",
    "session expiry discarded the edit",
  );
  await clickButton("Save");
  await waitForHeading("Outputs");
  await checkLayout("outputs");
  await openScreen("Inputs");
  await waitForHeading("Inputs");
  await clickLink("Edit");
  await page.getByText("Connection and security").click();
  await getField("Timeout").fill("20s");
  await clickButton("Save");
  await getRow(page, "frequency").getByText("Good").waitFor();
}

async function editConfigText({ openScreen, getField, clickButton }, edit) {
  await openScreen("Config file");
  const text = await getField("Config file").inputValue();
  assert.ok(!text.includes(PASSWORD));
  await getField("Config file").fill(edit(text));
  await clickButton("Review changes");
}

async function viewEventsWithMarkup(user) {
  const {
    page,
    openScreen,
    clickButton,
    waitForText,
    waitForHeading,
    waitForDialogClose,
    checkLayout,
  } = user;
  await editConfigText(
    user,
    (text) => `${text}
[inputs.sensors]
type = "mqtt"
url = "${BROKER_URL}"
topics = ["sensors/#"]
[outputs.latest]
type = "state"
[routes.keep]
from = ["sensors"]
to = ["latest"]
[routes.broken]
from = ["sensors"]
data = "{{ .msg.data.absent.key }}"
to = ["cloud"]
`,
  );
  await waitForHeading("Apply these changes?");
  await checkLayout("diff");
  await clickButton("Apply");
  await waitForText("The config is applied");

  await openScreen("State");
  await getRow(page, MARKUP).waitFor();
  await checkLayout("state");
  await openScreen("Live tail");
  await user.getField("Input").selectOption("sensors");
  await page.getByText("bus/meter").first().waitFor({ state: "detached" });
  await page.locator("summary").filter({ hasText: MARKUP }).first().click();
  await waitForText("From sensors");
  await checkLayout("tail");
  await openScreen("Audit");
  await getRow(page, "/limit").getByRole("cell", { name: "ok", exact: true }).waitFor();
  await checkLayout("audit");
  await user.getField("Point").fill("absent");
  await waitForText("No record matches absent/+/+.");
  await openScreen("Queues");
  await getRow(page, "routes.broken").waitFor();
  await checkLayout("queues");
  await clickButton("View");
  await page.getByRole("dialog").getByText(MARKUP).first().waitFor();
  await checkLayout("dead-letter");
  await page.keyboard.press("Escape");
  await waitForDialogClose();
  await user.expectStatus(409, async () => {
    await clickButton("Retry all");
    await waitForText("Not all were sent");
    await getRow(page, "The retry failed").waitFor();
  });
  await openScreen("Routes");
  await waitForHeading("Routes");
  await user.clickLink("broken");
  await waitForText("Fails");
  await user.getField("Payload").fill("");
  await clickButton("Save");
  await waitForHeading("Routes");
  await openScreen("Queues");
  await clickButton("Retry");
  await waitForText("Sent 1 event again");
}

async function breakAndRollBack(user) {
  const { page, openScreen, clickButton, waitForText, waitForHeading, expectStatus, checkLayout } =
    user;
  await expectStatus(422, async () => {
    await editConfigText(user, (text) => text.replace("keep_alive", "keep_alife"));
    await waitForText("keep_alive");
    await page.getByRole("button", { name: /^Line/ }).waitFor();
  });
  await checkLayout("config-error");
  await clickButton("Discard changes");
  await page.getByRole("alert").waitFor({ state: "detached" });

  // The config is valid, but the meter has no register 6000.
  await editConfigText(user, (text) => text.replace("address = 7", "address = 6000"));
  await waitForHeading("Apply these changes?");
  await clickButton("Apply");
  await user.waitForDialogClose();
  await openScreen("Points");
  await getRow(page, "frequency").getByText("Exception 02").last().waitFor();
  await openScreen("History");
  await waitForHeading("History");
  await clickButton("Changes");
  await waitForText("6000");
  await clickButton("Close");
  await checkLayout("history");
  await clickButton("Roll back");
  await waitForHeading(/^Roll back to revision/);
  await clickButton("Roll back");
  await waitForText("Rollback to");
  await openScreen("Points");
  await getRow(page, "frequency").getByText("Good").waitFor();
}

async function openEveryForm({ page, waitForText, checkLayout }) {
  for (const section of ["inputs", "outputs", "connections"]) {
    await page.goto(new URL(`#/add/${section}`, page.url()).href);
    await waitForText("Choose a type");
    for (const href of await page
      .locator(".type-card")
      .evaluateAll((links) => links.map((element) => element.href))) {
      await page.goto(href);
      await page.locator("main form").waitFor();
      await checkLayout(`${section}-${href.split("/").at(-1)}`);
      await page.goBack();
      await waitForText("Choose a type");
    }
    await page.goto(new URL("#/shared", page.url()).href);
    await waitForText("No connections");
  }
}

async function visitRemainingScreens({
  page,
  openScreen,
  getField,
  clickButton,
  waitForText,
  waitForHeading,
  expectStatus,
  checkLayout,
}) {
  for (const screen of ["Overview", "Inputs", "Routes", "Shared", "System"]) {
    await openScreen(screen);
    await waitForHeading(screen);
    await page.locator(".loading").first().waitFor({ state: "detached" });
    await checkLayout(screen.toLowerCase());
  }
  const diagnostics = await downloadFile(page, "Download");
  assert.ok(diagnostics.includes("readings") && !diagnostics.includes(PASSWORD));
  await expectStatus(401, async () => {
    await clickButton("Log out");
    await getField("Access token").fill("wrong");
    await page.keyboard.press("Enter");
    await waitForText("not the token");
  });
  await checkLayout("login");
  await getField("Access token").fill(TOKEN);
  await clickButton("Log in");
  await waitForHeading("System");
}

await runInBrowser(async (user) => {
  for (const step of [
    addModbusInput,
    addPoints,
    writeAndSearch,
    addOutputAndRoute,
    saveFormsAgain,
    viewEventsWithMarkup,
    breakAndRollBack,
    openEveryForm,
    visitRemainingScreens,
  ]) {
    console.log(step.name);
    await step(user);
  }
});
