// Edits the config while someone else changes it, and while its file has an edit that is not applied.
// The gateway starts with its last good config, since the file has an unknown key.

import assert from "node:assert/strict";
import { readFileSync, writeFileSync } from "node:fs";
import { runInBrowser } from "./browser.js";

const { LOGIN_LINK, TOKEN, CONFIG_FILE } = process.env;

const readFile = () => readFileSync(CONFIG_FILE, "utf8");
const editFile = (oldText, newText) =>
  writeFileSync(CONFIG_FILE, readFile().replace(oldText, newText));

/** Changes the config as another user. */
async function changeConfig(oldText, newText) {
  const response = await fetch(new URL("/api/v1/config", LOGIN_LINK), {
    method: "PUT",
    headers: { Authorization: `Bearer ${TOKEN}`, "Content-Type": "application/toml" },
    body: readFile().replace(oldText, newText),
  });
  assert.equal(response.status, 200);
}

/** Loads a screen afresh, so that nothing of the previous one is matched. */
async function loadScreen({ page }, path) {
  await page.goto(new URL(`/#/${path}`, LOGIN_LINK).href);
  await page.reload();
}

/** A screen that is still loading would get two revisions of the file, so the page is closed first. */
async function closePageAndEditFile({ page }, oldText, newText) {
  await page.goto("about:blank");
  editFile(oldText, newText);
}

async function typeText({ getField }, oldText, newText) {
  const field = getField("Config file");
  await field.fill((await field.inputValue()).replace(oldText, newText));
}

async function applyText({ clickButton, waitForHeading, waitForText }) {
  await clickButton("Review changes");
  await waitForHeading("Apply these changes?");
  await clickButton("Apply");
  await waitForText("The config is applied");
}

async function flipSwitchAfterLastGoodStart(user) {
  const { page, clickButton, waitForText } = user;
  await loadScreen(user, "outputs");
  await user.expectStatus(409, async () => {
    await page.getByRole("switch").click();
    await waitForText("+# typed on site");
    await clickButton("Cancel");
    await waitForText("Your change is not saved");
    assert.match(readFile(), /typed on site/);
    await page.getByRole("switch").click();
    await waitForText("+# typed on site");
    await user.checkLayout("skipped-file");
    await clickButton("Replace the file");
    await page.getByRole("switch", { checked: false }).waitFor();
  });
  await loadScreen(user, "history");
  await page.getByRole("listitem").filter({ hasText: "never applied" }).getByText("Changes").click();
  await waitForText("+# typed on site");
}

async function changeOnePasswordTwice(user) {
  const { getField, clickButton, waitForText, waitForHeading } = user;
  await loadScreen(user, "edit/outputs/cloud");
  await getField("Password").fill("second2");
  await changeConfig("hunter2", "first1");
  await user.expectStatus(412, async () => {
    await clickButton("Save");
    await waitForText('+password = "(new secret)"');
    await user.checkLayout("form-conflict");
    await clickButton("Cancel");
    await waitForText("Your change is not saved");
    assert.match(readFile(), /first1/);
    assert.equal(await getField("Password").inputValue(), "second2");

    await changeConfig('"ann"', '"bob"');
    await clickButton("Save");
    await waitForText('+username = "bob"');
    await clickButton("Save my changes too");
    await waitForHeading("Outputs");
  });
  assert.match(readFile(), /"bob"\npassword = "second2"/);
}

async function markErrorsInPlace(user) {
  const { page, getField, clickButton } = user;
  await loadScreen(user, "config");
  const markedNumber = page.locator(".source .error .line-number");
  await page.locator(".line-number").getByText("9", { exact: true }).waitFor();
  await typeText(user, '"bob"', '"bob');
  await user.expectStatus(422, async () => {
    await clickButton("Review changes");
    await page.getByRole("button", { name: "Line 4" }).waitFor();
  });
  assert.equal(await markedNumber.textContent(), "4");
  await user.checkLayout("text-error");
  await getField("Config file").press("Control+Home");
  await getField("Config file").press("Enter");
  assert.equal(await markedNumber.textContent(), "5");
  await typeText(user, '"bob', '"bob"');
  await markedNumber.waitFor({ state: "detached" });
}

async function mergeConflictingText(user) {
  const { getField, clickButton, waitForText } = user;
  await typeText(user, '"bob"', '"eve"');
  await changeConfig('second2"\nkeep_alive = "30s', 'third3"\nkeep_alive = "45s');
  await user.expectStatus(412, async () => {
    await clickButton("Review changes");
    await waitForText('+keep_alive = "45s"');
  });
  assert.match(await getField("Config file").inputValue(), /"eve"[^]*"30s"/);
  await user.checkLayout("text-conflict");
  await clickButton("Merge into my text");
  await waitForText("Your text has both changes");
  await applyText(user);
  assert.match(readFile(), /"eve"\npassword = "third3"\nkeep_alive = "45s"/);
}

async function applyFileWithTypedText(user) {
  const { getField, clickButton, waitForText } = user;
  await closePageAndEditFile(user, "45s", "50s");
  await loadScreen(user, "config");
  await typeText(user, '"eve"', '"joe"');
  await clickButton("Apply the file as it is");
  await waitForText("stays in the editor");
  await clickButton("Apply");
  await waitForText("The file is applied");
  assert.match(await getField("Config file").inputValue(), /"joe"/);
  await applyText(user);
  assert.match(readFile(), /"joe"[^]*"50s"/);
}

async function applyFileThatChangesDuringReview(user) {
  const { clickButton, waitForText } = user;
  await closePageAndEditFile(user, '"joe"', '"kim"');
  await loadScreen(user, "config");
  await clickButton("Apply the file as it is");
  await user.waitForHeading("Apply the file as it is?");
  editFile('"kim"', '"lee"');
  await user.expectStatus(412, async () => {
    await clickButton("Apply");
    await waitForText("The file has changed again");
  });
  await user.page.getByRole("dialog").getByText('+username = "lee"').waitFor();
  await clickButton("Apply");
  await waitForText("The file is applied");
}

async function saveFormOfRenamedEntry(user) {
  const { getField, clickButton, waitForText } = user;
  await loadScreen(user, "edit/outputs/cloud");
  await getField("Password").fill("fourth4");
  await changeConfig("[outputs.cloud]", "[outputs.uplink]");
  const expectedText = readFile();
  await user.expectStatus(412, async () => {
    await clickButton("Save");
    await waitForText("Someone else renamed or removed cloud");
  });
  assert.equal(await getField("Password").inputValue(), "fourth4");
  assert.equal(readFile(), expectedText);
}

async function rollBackSyntaxError(user) {
  const { page, getField, clickButton, waitForText } = user;
  const validText = readFile();
  await closePageAndEditFile(user, '"50s"', '"55s');
  await user.expectStatus(422, async () => {
    await loadScreen(user, "config");
    await page.getByRole("button", { name: "Line 7" }).waitFor();
  });
  await loadScreen(user, "edit/outputs/cloud");
  await getField("Password").waitFor();
  await user.expectStatus(409, async () => {
    await clickButton("Save");
    await page.getByRole("alert").getByText("syntax error on line 7").waitFor();
  });
  await loadScreen(user, "history");
  await clickButton("Roll back");
  await waitForText("The rollback replaces it, and History keeps it");
  await user.checkLayout("rollback-over-edit");
  await clickButton("Roll back");
  await waitForText("Rolled back to revision");
  assert.equal(readFile(), validText);
}

await runInBrowser(async (user) => {
  await user.page.goto(LOGIN_LINK);
  await user.page.getByRole("navigation", { name: "Screens" }).waitFor();
  await user.page.locator("main h1").waitFor();
  for (const step of [
    flipSwitchAfterLastGoodStart,
    changeOnePasswordTwice,
    markErrorsInPlace,
    mergeConflictingText,
    applyFileWithTypedText,
    rollBackSyntaxError,
    applyFileThatChangesDuringReview,
    saveFormOfRenamedEntry,
  ]) {
    console.log(step.name);
    await step(user);
  }
});
