// Adds a Modbus server through the page, maps its points and exports its register map.
// tests/gateway/page.rs starts the gateway and the meter.

import assert from "node:assert/strict";
import { text } from "node:stream/consumers";
import { runInBrowser } from "./browser.js";

const { LOGIN_LINK, LISTEN } = process.env;

await runInBrowser(async (user) => {
  const { page, getField, clickLink, clickButton, waitForText, waitForHeading, checkLayout } = user;
  await page.goto(LOGIN_LINK);
  await user.openScreen("Servers");
  await waitForHeading("No servers yet");
  await clickLink("Add server");
  await clickLink("Modbus");
  await getField("Name").fill("hmi");
  await getField("Listen").fill(LISTEN);

  await clickButton("Add point");
  await clickButton("Choose");
  await clickButton("Select bus/meter/limit");
  await clickButton("Done");
  await page.locator("dialog .field-error").waitFor();
  await getField("Address").fill("0");
  await getField("Type").selectOption("f32");
  await getField("Allow writes").check();
  await checkLayout("server-point");
  await clickButton("Done");
  await user.waitForDialogClose();

  await clickButton("Add point");
  await getField("Source").fill("bus/meter/limit");
  await getField("Address").fill("1");
  await clickButton("Done");
  await user.waitForDialogClose();
  await user.expectStatus(422, async () => {
    await clickButton("Save");
    await waitForText("overlaps");
  });
  await checkLayout("server-form");
  await clickButton("Edit point 2");
  await getField("Address").fill("2");
  await clickButton("Done");
  await user.waitForDialogClose();
  await clickButton("Save");
  await waitForText("Listening");
  await checkLayout("servers");

  // Saving again preserves the points.
  await clickLink("Edit");
  await page.getByRole("button", { name: "Edit point 2" }).waitFor();
  const [download] = await Promise.all([page.waitForEvent("download"), clickLink("Export map")]);
  assert.match(await text(await download.createReadStream()), /bus\/meter\/limit,holding,2,400003/);
  await clickButton("Save");
  await waitForHeading("Servers");
});
