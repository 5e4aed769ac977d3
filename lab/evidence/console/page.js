// What the page of `lab review` does beside its widgets. In a notebook, Jupyter looks after the kernel.
const CHECK_MS = 2000;
const REFRESH_MS = 60000;
const { kernelId } = JSON.parse(document.getElementById("jupyter-config-data").textContent);
const kernel = `/api/kernels/${kernelId}`;

const lost = Object.assign(document.createElement("div"), { className: "lab-lost", role: "alert", hidden: true });
lost.textContent =
  "The connection is lost, so nothing that you click here is done. " +
  "Reload the page, or if `lab review` has ended, start it again and open its new address.";
document.body.append(lost);
setInterval(async () => {
  lost.hidden = await fetch(kernel).then((answer) => answer.ok, () => false);
}, CHECK_MS);

// A due time passes with no commit, so a screen that shows the time is kept up to date.
setInterval(() => {
  if (document.querySelector(".lab-console .clock")) document.querySelector(".lab-console .refresh").click();
}, REFRESH_MS);

// Each load of the page has a kernel of its own. The request to end it bears the token in the page's address.
addEventListener("pagehide", () => fetch(kernel + location.search, { method: "DELETE", keepalive: true }));
