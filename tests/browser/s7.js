// Adds an S7 input and its points through the page, and writes to them.
// tests/gateway/s7/page.rs starts the gateway and the PLC.

import { runInBrowser } from "./browser.js";

const { LOGIN_LINK, PLC_URL } = process.env;

await runInBrowser(async (user) => {
  const { page, getField, clickLink, clickButton, waitForText, waitForHeading, checkLayout } = user;
  const waitForCell = (point, name) =>
    page
      .getByRole("row")
      .filter({ has: page.getByRole("cell", { name: point, exact: true }) })
      .getByRole("cell", { name, exact: true })
      .waitFor();
  async function startPoint(name, address) {
    await clickButton("Add point");
    await getField("Name").fill(name);
    await getField("Address").fill(address);
    await getField("Allow writes").check();
  }
  async function savePoint() {
    await clickButton("Save");
    await user.waitForDialogClose();
  }
  async function confirmWrite() {
    await clickButton("Continue");
    await waitForHeading("Write to the device?");
    await clickButton("Write");
    await user.waitForDialogClose();
  }

  await page.goto(LOGIN_LINK);
  await clickLink("Add an input");
  await clickLink("Siemens S7");
  await getField("Name").fill("plc");
  await getField("Address").fill(PLC_URL);
  await getField("Slot").fill("2");
  await clickButton("Test connection");
  await waitForText("The connection works");
  await checkLayout("s7-input");
  await clickButton("Save");
  await waitForHeading("No devices yet");
  await clickButton("Add device");
  await getField("Interval").fill("200ms");
  await clickButton("Save");
  await waitForText("permit PUT/GET access");

  await startPoint("level", "DB1.DBW0");
  await getField("Type").selectOption("f32");
  await user.expectStatus(422, async () => {
    await clickButton("Save");
    await waitForText("the type has 4 bytes");
  });
  await getField("Address").fill("%db1.dbd0");
  await savePoint();
  await startPoint("batch", "DB1.DBB4");
  await getField("Type").selectOption("wstring");
  await getField("Length").fill("2");
  await checkLayout("s7-point");
  await savePoint();
  await startPoint("absent", "DB9.DBW0");
  await user.expectStatus(422, async () => {
    await clickButton("Save");
    await waitForText("a word can be signed or unsigned");
  });
  await getField("Type").selectOption("i16");
  await savePoint();
  await startPoint("open", "DB1.DBX12.2");
  await savePoint();
  await waitForCell("open", "Good");
  await waitForCell("level", "2.5");
  await waitForCell("level", "DB1.DBD0");
  await waitForText("Optimized block access");

  for (const [name, value] of Object.entries({ level: "7.25", batch: "42" })) {
    await clickButton(`Write ${name}`);
    await getField("New value").fill(value);
    await confirmWrite();
    await waitForCell(name, value);
  }
  await clickButton("Write open");
  await confirmWrite();
  await waitForCell("open", "true");
  await checkLayout("s7-points");
});
