// Uses the points screen with a driver that has no page files of its own.
// tests/gateway/example_driver.rs starts the gateway and the device.

import assert from "node:assert/strict";
import { runInBrowser } from "./browser.js";

await runInBrowser(async (user) => {
  const { page, getField, openScreen, clickButton, waitForHeading, waitForDialogClose } = user;
  const waitForCell = (point, name) =>
    page
      .getByRole("row")
      .filter({ has: page.getByRole("cell", { name: point, exact: true }) })
      .getByRole("cell", { name, exact: true })
      .waitFor();

  await page.goto(process.env.LOGIN_LINK);
  await openScreen("Points");
  await waitForCell("temp", "20");
  await waitForCell("temp", "Good");
  await waitForCell("temp", "t");
  assert.deepEqual(await page.getByRole("columnheader").allTextContents(), [
    "Point",
    "Value",
    "Quality",
    "Key",
    "Type",
    "Read at",
    "Actions",
  ]);
  assert.equal(await page.getByRole("button", { name: /^(Write temp|Import)$/ }).count(), 0);

  await clickButton("Write setpoint");
  await getField("New value").fill("180");
  await clickButton("Continue");
  await waitForHeading("Write to the device?");
  await clickButton("Write");
  await waitForDialogClose();
  await waitForCell("setpoint", "180");
  await user.checkLayout("example-points");

  await clickButton("Add point");
  await getField("Name").fill("target");
  await getField("Key").fill("s");
  await user.checkLayout("example-point");
  await clickButton("Save");
  await waitForDialogClose();
  await waitForCell("target", "180");

  await clickButton("Add device");
  await getField("Profile").selectOption("thermometer");
  await clickButton("Save");
  await waitForCell("temp", "20 C");

  await user.clickLink("Input settings");
  await getField("Address").waitFor();
  await openScreen("Shared");
  await user.clickLink("Add profile");
  await getField("File").waitFor();
});
